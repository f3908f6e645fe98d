"""Running a command as a child process, and handling this process's signals."""
