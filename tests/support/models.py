"""A tiny random Llama, and an engine that says what it is told to."""

import asyncio

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.recording import Budget
from lorimer.gateway.template import ChatTemplate
from lorimer.harness.whitebox.options import AgentOptions
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.harness.whitebox.tools import ToolSet
from lorimer.inference.engine import Generation
from support.packages import unpacked

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_template_of(family):
    """The makers' own template, as the trl package ships it."""
    return (unpacked("trl==1.20.0") / f"trl/chat_templates/{family}.jinja").read_text()


def tiny_tokenizer(template=CHATML):
    corpus = [
        *(HarnessSpace().build_options(f"S{level}T0O0C0W0").system_prompt for level in range(3)),
        Fenced().describe(ToolSet(AgentOptions(), 0).tools),
        "system user assistant touch done",
    ]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=480,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(corpus, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=template)


def save_tiny_model(folder, seed=0):
    tokenizer = tiny_tokenizer()
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,  # large enough that a wrong context changes the logits
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def plain_logprobs(model, prompt, completion, temperature=1.0):
    """What an untouched transformers model says, one sequence at a time."""
    logits = model(torch.tensor([prompt + completion], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


class ScriptedEngine:
    """`replies` is a list, whose last repeats, or a function of the prompt's text.

    It spells letter by letter, as no tokenizer would, to expose re-encoding. With a `gate`, it waits.
    """

    takes_images = True

    def __init__(self, tokenizer, replies, logprob=-0.5):
        self.prompts = []
        self.completions = []
        self.samplings = []
        self.gate = None
        self.tokenizer = tokenizer
        self.logprob = logprob
        self._replies = replies

    def text(self, call):
        return self.tokenizer.decode(self.prompts[call])

    def spell(self, reply):
        return [
            *(token for letter in reply for token in self.tokenizer.encode(letter)),
            self.tokenizer.eos_token_id,
        ]

    def open_gate(self):
        self._loop.call_soon_threadsafe(self.gate.set)

    async def generate(self, prompt, sampling):
        self.prompts.append(list(prompt))
        self.samplings.append(sampling)
        script = self._replies
        reply = script(self.text(-1)) if callable(script) else script[min(len(self.prompts), len(script)) - 1]
        if self.gate:
            self._loop = asyncio.get_running_loop()
            await self.gate.wait()
        tokens = self.spell(reply)[: sampling.max_tokens]
        self.completions.append(tokens)
        return Generation(tokens, [self.logprob] * len(tokens))


def scripted_gateway(
    replies, template=CHATML, logprob=-0.5, reply_tokens=200, context_tokens=4000, budget=None
):
    tokenizer = tiny_tokenizer(template)
    chat = ChatTemplate(tokenizer, frozenset([tokenizer.eos_token_id]))
    engine = ScriptedEngine(tokenizer, replies, logprob)
    return Gateway(engine, chat, 1.0, reply_tokens, context_tokens, budget or Budget())
