"""Running a trained generator on aligned crops, and saving its images."""
