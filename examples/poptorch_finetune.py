"""Fine-tune a pretrained MiniLM as a pipeline over two IPUs, with gradient accumulation.

The task is to tell praise from complaint in short reviews, which are put together from word lists so that nothing but
the model is downloaded. The test reviews use only adjectives that training never saw, so the accuracy on them comes
from what the pretrained model knows of English.
"""

import itertools

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import poptorch

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
MICRO_BATCH, ACCUMULATION, EPOCHS, TOKENS = 4, 4, 3, 12

SUBJECTS = ["film", "meal", "hotel", "book", "concert", "service"]
TEMPLATES = ["The {subject} was {adjective}.", "I found the {subject} really {adjective}."]
TRAINING_WORDS = {0: "bad awful boring poor dreadful disappointing", 1: "good great lovely superb delightful enjoyable"}
TEST_WORDS = {0: "terrible horrible dull lousy", 1: "excellent wonderful fantastic brilliant"}


def reviews(words: dict[int, str], tokenizer: AutoTokenizer) -> torch.utils.data.TensorDataset:
    labelled = [
        (template.format(subject=subject, adjective=adjective), label)
        for label, adjectives in words.items()
        for template, subject, adjective in itertools.product(TEMPLATES, SUBJECTS, adjectives.split())
    ]
    texts, labels = zip(*labelled)
    # A program has fixed shapes, so every review is padded to one length.
    tokens = tokenizer(list(texts), padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt")
    return torch.utils.data.TensorDataset(tokens["input_ids"], tokens["attention_mask"], torch.tensor(labels))


def accuracy(predictor: poptorch.PoplarExecutor, dataset: torch.utils.data.Dataset) -> float:
    loader = poptorch.DataLoader(predictor.options, dataset, MICRO_BATCH)
    hits = [predictor(ids, attention_mask=mask).logits.argmax(1) == labels for ids, mask, labels in loader]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    options = poptorch.Options().randomSeed(0).outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(ACCUMULATION)

    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    training_set, test_set = reviews(TRAINING_WORDS, tokenizer), reviews(TEST_WORDS, tokenizer)
    model = AutoModelForSequenceClassification.from_pretrained(CHECKPOINT, num_labels=2)
    model.bert.embeddings.requires_grad_(False)
    # The embeddings and two layers go on IPU 0, and everything from here on goes on IPU 1.
    poptorch.BeginBlock(model.bert.encoder.layer[2], ipu_id=1)

    loader = poptorch.DataLoader(options, training_set, MICRO_BATCH, shuffle=True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=EPOCHS * len(loader))
    trainer = poptorch.trainingModel(model.train(), options, optimizer)
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for ids, mask, labels in loader:
            losses.append(trainer(ids, attention_mask=mask, labels=labels).loss)
            schedule.step()
            trainer.setOptimizer(optimizer)
        print(f"epoch {epoch}: loss {torch.cat(losses).mean():.3f}")

    # The trained weights reach this executor by themselves. Filling a pipeline of two stages takes two iterations.
    predictor = poptorch.inferenceModel(model.eval(), poptorch.Options().deviceIterations(2))
    print(f"accuracy on unseen adjectives: {accuracy(predictor, test_set):.0%}")
    print(trainer.estimate())


if __name__ == "__main__":
    main()
