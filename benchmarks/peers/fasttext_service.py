"""Baseline server: an async FastAPI handler that calls fastText, which is trained at start-up."""

import re
from pathlib import Path

import fasttext
import pandas as pd
from fastapi import FastAPI
from pydantic import BaseModel


class Sample(BaseModel):
    text: str


def tokenize_text(text: str) -> str:
    return " ".join(re.findall(r"\w+|[^\w\s]", text.lower()))


rows = pd.read_csv("train.csv", keep_default_na=False).sample(frac=1, random_state=0)
Path("train.txt").write_text(
    "\n".join("__label__" + rows.label + " " + rows.text.map(tokenize_text))
)
model = fasttext.train_supervised(
    "train.txt", epoch=25, lr=1.0, dim=64, wordNgrams=2, bucket=500_000, thread=1, verbose=0
)
app = FastAPI()


@app.post("/predict")
async def predict_sample(sample: Sample) -> dict[str, str]:
    # For a single string, `predict` fails under NumPy 2.
    labels, _ = model.predict([tokenize_text(sample.text)])
    return {"prediction": labels[0][0].removeprefix("__label__")}
