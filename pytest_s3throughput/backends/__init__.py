"""The stores that tests run against: real S3, moto and the simulator."""
