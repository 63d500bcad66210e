"""Generates from a Llama with a paged KV cache. All but the embedding and the matrix products is jitops'.

python tools/generate.py "What is the capital of France?" "Write a haiku about rain."
"""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import jitops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = 16


class Server:
    """Serves a batch of requests from a transformers LlamaForCausalLM, of which it runs only the weights."""

    def __init__(self, model: Any, requests: int, max_length: int, blocks: int) -> None:
        self.model, config, device = model, model.config, model.device
        if (
            config.model_type != "llama"
            or config.hidden_act != "silu"
            or config.attention_bias
            or config.mlp_bias
        ):
            raise ValueError("the model must be a Llama with SiLU and no biases")
        self.heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        self.size, self.max_length = config.head_dim, max_length
        self.layers = []
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            qkv = torch.cat(
                [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
            ).detach()
            gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).detach()
            # As vLLM keeps it. No row that was not written reaches a result, so it need not be cleared.
            cache = qkv.new_empty(blocks, self.heads[1], PAGE, 2 * self.size)
            self.layers.append((layer, qkv, gate_up, *cache.transpose(1, 2).chunk(2, -1)))
        tables = model.model.rotary_emb(qkv, torch.arange(max_length, device=device)[None])
        self.cos, self.sin = (table[0, :, : self.size // 2] for table in tables)

        self.free_blocks = list(range(blocks))
        self.pages: list[list[int]] = [[] for _ in range(requests)]
        self.lengths = [0] * requests
        self.graph: torch.cuda.CUDAGraph | None = None

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        bounds: Tensor,
        lengths: Tensor,
        table: Tensor,
        most_new: int,
    ) -> Tensor:
        """The logits after each request's last token. The tokens of all requests are packed in one row."""
        epsilon = self.model.config.rms_norm_eps
        x = self.model.model.embed_tokens(tokens)
        residual = torch.zeros_like(x)
        for layer, qkv, gate_up, keys, values in self.layers:
            jitops.fused_add_rms_norm_cu(x, residual, layer.input_layernorm.weight, epsilon)
            q, k, v = F.linear(x, qkv).unflatten(1, (-1, self.size)).split(self.heads, 1)
            jitops.fused_qk_rope_reshape_and_cache(
                q, k, v, keys, values, slots, positions, self.cos, self.sin, k_scale=None, v_scale=None,
                is_neox=True, flash_layout=True, q_out=q, k_out=k, output_zeros=False,
            )  # fmt: skip
            attended = jitops.unified_attention(
                q, keys, values, q.new_empty(q.shape), bounds, most_new, lengths, self.max_length,
                softmax_scale=self.size**-0.5, causal=True, window_size=(-1, -1), block_table=table,
                softcap=0.0, q_descale=None, k_descale=None, v_descale=None,
            )  # fmt: skip
            x = layer.self_attn.o_proj(attended.flatten(1))
            jitops.fused_add_rms_norm_cu(x, residual, layer.post_attention_layernorm.weight, epsilon)
            x = layer.mlp.down_proj(jitops.gated_activation(F.linear(x, gate_up)))
        jitops.fused_add_rms_norm_cu(x, residual, self.model.model.norm.weight, epsilon)
        return self.model.lm_head(x[bounds[1:] - 1])

    def _place(self, request: int) -> tuple[int, int]:
        """The position and the slot of a request's next token."""
        position, pages = self.lengths[request], self.pages[request]
        if position == self.max_length or (position % PAGE == 0 and not self.free_blocks):
            raise ValueError(f"there is no room for token {position} of request {request}")
        if position % PAGE == 0:
            pages.append(self.free_blocks.pop())
        self.lengths[request] += 1
        return position, pages[-1] * PAGE + position % PAGE

    def finish(self, request: int) -> None:
        """Frees a request's pages, and its place in the batch."""
        self.free_blocks += self.pages[request]
        self.pages[request], self.lengths[request] = [], 0

    @torch.no_grad()
    def step(self, new_tokens: list[list[int]]) -> Tensor:
        """Takes any number of new tokens for each request. The logits of one with none mean nothing."""
        rows, bounds = [], [0]
        for request, tokens in enumerate(new_tokens):
            # An idle request keeps a row, with a slot of -1, so that a decode step always has one shape.
            rows += [(token, *self._place(request)) for token in tokens] or [(0, 0, -1)]
            bounds.append(len(rows))
        lengths = [length if tokens else 0 for length, tokens in zip(self.lengths, new_tokens, strict=True)]
        table = [pages + [0] * (-(-self.max_length // PAGE) - len(pages)) for pages in self.pages]
        columns = *zip(*rows, strict=True), bounds, lengths, table
        inputs = [torch.tensor(column, dtype=torch.int32, device=self.model.device) for column in columns]
        most_new = max(1, *map(len, new_tokens))
        if most_new > 1 or self.model.device.type == "cpu":
            return self.forward(*inputs, most_new)

        # The kernels read lengths, slots and pages on the device, so one graph serves every decode step.
        if self.graph is None:
            self.forward(*inputs, 1)  # loads the kernels; it writes to the cache what the replay will
            self.graph, self.graph_inputs = torch.cuda.CUDAGraph(), inputs
            with torch.cuda.graph(self.graph):
                self.graph_logits = self.forward(*inputs, 1)
        for kept, new in zip(self.graph_inputs, inputs, strict=True):
            kept.copy_(new)
        self.graph.replay()
        return self.graph_logits.clone()


def generate(model: Any, prompts: list[list[int]], max_new: int, end: int | None) -> list[list[int]]:
    """Each prompt's greedy continuation, up to and with the token `end`."""
    blocks = sum(-(-(len(prompt) + max_new) // PAGE) for prompt in prompts)
    server = Server(model, len(prompts), max(map(len, prompts)) + max_new, blocks)
    answers: list[list[int]] = [[] for _ in prompts]
    pending = list(prompts)
    while max_new > 0 and any(pending):
        for request, token in enumerate(server.step(pending).argmax(-1).tolist()):
            if pending[request]:
                answers[request].append(token)
                pending[request] = [token]
                if token == end or len(answers[request]) == max_new:
                    server.finish(request)
                    pending[request] = []
    return answers


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--max-new", type=int, default=64, help="tokens in an answer")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    chats = [[{"role": "user", "content": question}] for question in arguments.questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    answers = generate(model, prompts, arguments.max_new, tokenizer.eos_token_id)
    for question, answer in zip(arguments.questions, answers, strict=True):
        print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
