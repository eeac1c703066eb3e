"""What the model is asked, so that it writes its own calibration text."""

REQUESTS = (
    "Explain how a heat pump works, and when it beats a gas boiler.",
    "Write a Python function that merges overlapping intervals, with a docstring and an example.",
    "My neighbour's dog barks all night. How do I raise it without starting a quarrel?",
    "A train covers 240 km in 3 hours and then 150 km in 2.5 hours. Work out its average speed step by step.",
    "Write a short story about a lighthouse keeper who receives an unexpected letter.",
    "What is the difference between a process and a thread? Give a short example in C.",
    "Plan three days of cheap vegetarian dinners, with a shopping list.",
    "Rewrite this more formally: hey, can't make the call tomorrow, something came up, let's do friday instead",
    "Write an SQL query that finds each customer's latest order, and explain it.",
    "Why did the Western Roman Empire fall?",
    "Explique en français pourquoi les saisons changent.",
    "Dame consejos para preparar una entrevista de trabajo.",
    "请用中文介绍一下长城的历史。",
    "Return a JSON object that describes a library book, with six fields.",
    "I have had a headache for two days. What might cause it?",
    "Compare renting and buying a home in a table.",
)

OPENINGS = (
    "The river rises in the northern hills and",
    "Abstract. We study the effect of",
    "She had not been back to the village since",
    "LONDON, Tuesday - Shares fell sharply after",
    "In 1848, the",
    "Frequently asked questions\n\nQ:",
    "Theorem 2.1. Let",
    "Mitochondria are",
    "import os\nimport re\nfrom collections import defaultdict\n\n\nclass",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int",
    "export async function",
    "# Installation\n\nThis library",
    "def parse_config(path, defaults=None):\n",
    "Die Geschichte der Stadt beginnt im",
    "La economía del país depende de",
    "Москва является",
)
