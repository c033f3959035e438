"""What any part may need of the machine: errors, files and buckets, the console, process settings and devices."""
