"""Measures the DataLoaders of an unchanged script, for `s3throughput run`.

| Module | Runs in | Its job |
|---|---|---|
| `supervisor` | the command | starts the script, and passes signals on |
| `hooks` | the script | patches DataLoader, and keeps our faults away from the script |
| `loaders` | the script | describes a loader, and where it was made |
| `observer` | the script | gives each loader a round of the meter, and reports its epochs |
| `records` | both | what they leave for each other in a temporary folder |
| `time_limit` | both | stops the script when its --seconds are up, but never in a save |
| `results`, `report` | the command | turn the records into results, and show them |
"""
