"""Loading a registered model with MLflow alone, and the same reply from transformers alone."""

import mlflow
import pytest
import transformers
from mlflow import MlflowClient

MESSAGES = [{"role": "user", "content": "Create the file done."}]
REPLY_TOKENS = 12


def load_registered(uri, alias):
    """Return the only registered model's version with this alias, and that model, set to decode greedily."""
    client = MlflowClient(uri, uri)
    (registered,) = client.search_registered_models()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        name = f"models:/{registered.name}@{alias}"
        model = mlflow.pyfunc.load_model(name, model_config={"do_sample": False})
    return client.get_model_version_by_alias(registered.name, alias), model


def ask_mlflow(model):
    (answer,) = model.predict({"messages": MESSAGES, "max_tokens": REPLY_TOKENS})
    return answer["choices"][0]["message"]["content"]


def ask_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    architecture = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=REPLY_TOKENS, do_sample=False)
    reply = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).lstrip()
    assert reply
    return reply
