"""The places in a generated query that get a new value each time it is asked, as a literal or as a parameter."""

import datetime
import re

_SLOT = re.compile(r"⟦(\d+)⟧")
NUMBERS = ["2", "-3", "1", "0", "100", "0.5", "-1.25", "2.50", "0.25e0", "-1.5e0", "NULL", "true::INT"]


def moment():
    return f"TIMESTAMPTZ '{datetime.datetime.now(datetime.UTC) - datetime.timedelta(milliseconds=2)}'"


class Slots:
    def __init__(self, rng):
        self.rng, self.choosers, self.parameters = rng, [], set()

    def add(self, choose):
        """`choose` gives a constant as SQL."""
        if self.rng.random() < 0.5:
            self.parameters.add(len(self.choosers))
        self.choosers.append(choose)
        return f"⟦{len(self.choosers) - 1}⟧"

    def among(self, constants):
        return self.add(lambda: self.rng.choice(constants))

    def fill(self, sql, oracle, with_parameters=True):
        """The SQL and its parameters, which have whatever Python type DuckDB gives each constant."""
        texts, params = {}, {}
        for number in sorted(set(map(int, _SLOT.findall(sql)))):
            texts[number] = self.choosers[number]()
            if with_parameters and number in self.parameters:
                (params[f"p{number}"],) = oracle.execute(f"SELECT {texts[number]}").fetchall()[0]
                texts[number] = f"$p{number}"
        return _SLOT.sub(lambda found: texts[int(found[1])], sql), params or None
