"""Measures the loaders of an unchanged script.

`s3throughput run` watches the script as it trains. `s3throughput check` and
`throughput_meter.script` take its training loader, and drive that alone.

| Module | For | Runs in | Its job |
|---|---|---|---|
| `hooks`, `functions` | both | the script | patch DataLoader, or the named function |
| `loaders` | both | the script | describe a loader, and tell which one trains |
| `records` | both | both | what they leave for each other in a temporary folder |
| `source` | both | the command | serves a folder as the script's bucket |
| `supervisor` | run | the command | starts the script, and passes signals on |
| `observer` | run | the script | gives each loader a round of the meter |
| `time_limit` | run | both | stops the script after --seconds, but never in a save |
| `report` | run | the command | turns the records into results, and shows them |
| `sides` | check | the command | makes each revision a side of the measuring loop |
| `launch` | check | the command | starts the script in a workspace, and asks it for turns |
| `isolation` | check | both | gives it free ports, and no trackers |
| `driver` | check | the script | takes the loader, and reads it as asked |
| `verdict` | check | the command | says what happened, the cause and the fix |
"""
