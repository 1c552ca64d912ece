"""Invented people with a name, a birth date, a city and an email, in faulty copies. And how well clusters fit them."""

import itertools
import random
import string
from collections import Counter
from datetime import date, timedelta

import pyarrow as pa

from dwtools.matching.vocabulary import listed

SYLLABLES = [a + b + c for a in "bdfghklmnprstvwz" for b in "aeiou" for c in ("", "", "n", "r", "l", "s", "ck")]
HOSTS = ["gmail.com", "gmail.com", "gmail.com", "yahoo.com", "hotmail.com", "outlook.com"]
COPIES = {1: 30, 2: 20, 3: 14, 4: 11, 5: 9, 6: 7, 7: 5, 8: 4}


def _skewed(rng, known, invented, offset):
    """Draws by Zipf's law. The commonest given name has about 2%, surname 1%, and city 15%."""
    made = ["".join(rng.choices(SYLLABLES, k=rng.choice((2, 2, 3)))) for _ in range(invented)]
    words = rng.sample(sorted(known), len(known)) + made
    weights = list(itertools.accumulate(1 / (rank + offset) for rank in range(len(words))))
    return lambda: rng.choices(words, cum_weights=weights)[0].title()


def _typo(rng, text):
    i, j = rng.randrange(len(text)), rng.randrange(len(text))
    letters, letter, how = list(text), rng.choice(string.ascii_lowercase), rng.randrange(5)
    if how < 2:
        j = j if how else min(i + 1, len(text) - 1)
        letters[i], letters[j] = letters[j], letters[i]
    else:
        letters[i] = (letter, "" if len(text) > 2 else letter, letters[i] + letter)[how - 2]
    return "".join(letters)


def _misdated(rng, born):
    how = rng.randrange(5)
    if how == 0:
        text, i = born.isoformat(), rng.choice((2, 3, 5, 6, 8, 9))
        return text[:i] + rng.choice(string.digits) + text[i + 1 :]
    days = (rng.randint(1, 9), rng.randint(1, 95), rng.choice((30, 31)), 365)[how - 1]
    return (born + timedelta(days * rng.choice((-1, 1)))).isoformat()


def people(rows, seed, missing=0.15, faults=0.2, copies=COPIES, invented=False):
    """A table with opaque keys, and each key's true person. With `invented`, the matcher knows none of the words."""
    rng = random.Random(seed)
    given, surname, city = (
        _skewed(rng, () if invented else listed(words), more, offset)
        for words, more, offset in (("given_names", 1500, 9), ("surnames", 20_000, 13), ("cities", 400, 1.2))
    )
    made, taken = [], set()
    for person in itertools.count():
        if len(made) >= rows:
            break
        first, last, home = given(), surname(), city()
        born = date(1935, 1, 1) + timedelta(rng.randrange(75 * 365))
        box = rng.choice([f"{first}.{last}", first[0] + last, f"{first}{rng.randrange(100)}", given() + surname()])
        host = rng.choice(HOSTS) if rng.random() < 0.6 else f"{surname()}.{rng.choice(('com', 'org', 'net'))}"
        while (email := f"{box}@{host}".lower()) in taken:
            box += str(rng.randrange(10))
        taken.add(email)
        for copy in range(rng.choices(list(copies), list(copies.values()))[0]):
            row = [first, last, born.isoformat(), home, email]
            for i in range(5):
                if rng.random() < faults * (1 if copy else 0.25):
                    row[i] = _misdated(rng, born) if i == 2 else _typo(rng, row[i])
                    row[i] = _typo(rng, row[i]) if i != 2 and rng.random() < 0.3 else row[i]
            if copy and rng.random() < 0.03:  # moved, or has another address
                row[3:] = (city(), row[4]) if rng.random() < 0.5 else (row[3], f"{given()}{person}@{host}".lower())
            if copy and rng.random() < faults / 2:
                row[:2] = row[1::-1]
            made.append((person, [None if rng.random() < missing else value for value in row]))
    made = rng.sample(made[:rows], rows)
    names = ("first_name", "surname", "dob", "city", "email")
    columns = {name: [row[i] for _, row in made] for i, name in enumerate(names)}
    return pa.table({"id": range(rows), **columns}), dict(enumerate(person for person, _ in made))


def accuracy(result, truth):
    """Pairwise precision, recall and F1."""
    found = [(truth[row["id"]], row["dw_cluster"]) for row in result.clusters.to_arrow().to_pylist()]
    right, true, made = (
        sum(n * (n - 1) // 2 for n in Counter(each).values()) for each in (found, *zip(*found, strict=True))
    )
    return right / made if made else 1.0, right / true if true else 1.0, 2 * right / (true + made or 1)


def febrl(path, seed=0):
    """A FEBRL file with its rows shuffled, and with opaque keys in place of those that tell the truth."""
    header, *lines = (line.split(", ") for line in path.read_text().splitlines())
    random.Random(seed).shuffle(lines)
    columns = {name: [line[i].strip() or None for line in lines] for i, name in enumerate(header) if i}
    return pa.table({"id": range(len(lines)), **columns}), {i: line[0].split("-")[1] for i, line in enumerate(lines)}
