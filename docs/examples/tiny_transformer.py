"""The model that the examples run. Its one tie to attnreg is the call of `attnreg.attention`."""

import torch
from torch import nn

import attnreg

VOCAB, HEADS, KV_HEADS, HEAD_DIM, MAX_SEQ_LEN = 256, 4, 2, 64, 128
WIDTH = HEADS * HEAD_DIM
LAYERS = [attnreg.AttentionSpec(num_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=HEAD_DIM)] * 2

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
TOLERANCE = 2e-2 if torch.float16 == DTYPE else 1e-4


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), qkv)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, hidden, attention):
        heads = self.qkv(hidden).unflatten(1, (-1, HEAD_DIM))
        query, key, value = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        hidden = hidden + self.out(attention(query, key, value, layer=self.layer).flatten(1))
        return hidden + self.mlp(hidden)


class Transformer(nn.Module):
    """Takes all of a step's tokens end to end, and gives a row of logits for each."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Embedding(MAX_SEQ_LEN, WIDTH)
        self.blocks = nn.ModuleList(Block(layer) for layer in range(len(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB))
        self.to(DEVICE, DTYPE).requires_grad_(False)

    def forward(self, token_ids, positions, attention=attnreg.attention):
        return self.head(self.body(token_ids, positions, attention))

    def body(self, token_ids, positions, attention=attnreg.attention):
        hidden = self.tokens(token_ids) + self.positions(positions)
        for block in self.blocks:
            hidden = block(hidden, attention)
        return hidden

    def check(self, token_ids, logits):
        """Raise unless these are the last logits of one request, run whole and without attnreg."""
        positions = torch.arange(len(token_ids), device=DEVICE)
        expected = self(torch.tensor(token_ids, device=DEVICE), positions, dense_attention)
        torch.testing.assert_close(logits, expected[-len(logits) :], atol=TOLERANCE, rtol=0)


def dense_attention(query, key, value, layer):
    heads_first = (each.transpose(0, 1)[None] for each in (query, key, value))
    out = nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return out[0].transpose(0, 1)
