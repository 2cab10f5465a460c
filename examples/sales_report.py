"""A pandas report, with the work spread over the CPUs of this machine or of a cluster.

pip install '.[pandas]'
python examples/sales_report.py
"""

import tempfile

import numpy

import shoal.pandas as pd

numbers = numpy.arange(200_000)
orders = pd.DataFrame({"shop": numbers % 397, "cents": 100 + numbers**2 % 19_891})
shops = pd.DataFrame({"shop": range(400), "region": ["north", "south", "east", "west"] * 100})

with tempfile.TemporaryDirectory() as folder:  # On a cluster, every node must see the path.
    orders.to_csv(f"{folder}/orders.csv", index=False)
    sales = pd.read_csv(f"{folder}/orders.csv").merge(shops, on="shop")
    report = sales.groupby("region")["cents"].agg(["count", "sum"])
    print(report.sort_values("sum", ascending=False))
