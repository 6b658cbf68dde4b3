"""What happens when a stage fails.

retries.py tries the stage again, after damaged_files.py has dealt with any damaged file. If the stage still
fails, failure.py reports that.
"""
