"""What the command writes: results.json, samples.csv, the console text and report.html."""
