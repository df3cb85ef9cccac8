"""Running jobs and reporting on them. Importing it never imports torch."""
