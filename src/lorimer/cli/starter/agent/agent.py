# /// script
# dependencies = ["openai==3.76.1"]
# ///
"""This agent reads a question on its standard input, and answers it from a database."""

import json
import sqlite3
import sys
from pathlib import Path
from typing import Any

from openai import OpenAI

SYSTEM = (
    "You are a SQL assistant. Find the answer in products(name, price, stock, weight) "
    "with a query like SELECT stock FROM products WHERE name = 'sofa', and then say it."
)
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
TOOLS: list[Any] = [
    {"type": "function", "function": {"name": "sql", "description": "Run a query.", "parameters": QUERY}},
    {"type": "function", "function": {"name": "schema", "description": "Show the tables."}},
]


def call_tool(name: str, arguments: dict[str, Any]) -> str:
    queries = {"sql": arguments.get("query"), "schema": "SELECT sql FROM sqlite_master"}
    if not queries.get(name):
        return "Error: call sql with a query, or schema."
    database = sqlite3.connect(":memory:")
    database.executescript(Path("shop.sql").read_text())
    try:
        rows = database.execute(str(queries[name])).fetchmany(3)
    except sqlite3.Error as error:
        return f"Error: {error}"
    table = "\n".join(", ".join(map(str, row)) for row in rows)
    return f"Result: {table}\nNow state the answer." if rows else "No rows."


client = OpenAI()  # Lorimer sets OPENAI_BASE_URL and OPENAI_API_KEY, and takes any name for the model.
question = f"Write a SQL query: {sys.stdin.read().strip()}"
messages: list[Any] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]

while True:  # Lorimer stops the agent after episode.max_turns replies.
    reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS).choices[0].message
    messages.append(reply)
    if not reply.tool_calls:
        print(reply.content)
        break
    for call in reply.tool_calls:
        assert call.type == "function"
        result = call_tool(call.function.name, json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
