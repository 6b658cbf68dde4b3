"""Small files of rows."""

import json


def make_questions(count):
    return [{"prompt": f"What is {number} plus 1?", "answer": number + 1} for number in range(count)]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
