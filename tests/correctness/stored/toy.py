"""A language model whose pickles depend on no release of transformers."""

import torch


class Toy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Embedding(97, 2), torch.nn.Linear(2, 97)

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        logits = self.head(self.body(input_ids))
        loss = torch.nn.functional.cross_entropy(logits.view(-1, 97), labels.view(-1))
        return {"loss": loss, "logits": logits}


def passing_on(forward, input_ids, labels=None):
    return forward(input_ids=input_ids, labels=labels)
