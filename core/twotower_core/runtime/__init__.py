"""What a process needs from its machine: files, locks, threads and child processes."""
