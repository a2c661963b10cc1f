"""Compares the loss of examples/gpt.py, step by step, with that of transformers' GPT-2 from the same weights.

    python -m benchmarks.gpt_loss TEXT [--ranks 1 2] [the example's options]

Dropout is off. On a GPU both run under bfloat16 autocast, and ranks may share a card. It exits 1 past 2%.
"""

import argparse
import re
import subprocess
import sys

import numpy as np
import torch
import transformers

from examples import gpt

LIMIT = 0.02


def pytorch_losses(args):
    folder = gpt.model_folder(args.model)
    tokens = gpt.read_tokens(gpt.Tokenizer.from_file(str(folder / "tokenizer.json")), args)
    model = transformers.GPT2LMHeadModel.from_pretrained(folder, use_kernels=False).to(args.device).eval()
    optimizer = torch.optim.AdamW(gpt.parameter_groups(model), lr=args.lr, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: gpt.rate_share(step, args))
    for step in range(1, args.steps + 1):
        batch = torch.tensor(gpt.passages(tokens, step, args), device=args.device)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=args.device == "cuda"):
            logits = model(batch[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        yield loss.item()


def hangsafe_losses(options, ranks):
    command = [sys.executable, gpt.__file__, *options, "--dropout=0", "--log-every=1", "--sample=0"]
    if ranks > 1:  # NCCL lets ranks share a card if each seems to be on a host of its own
        each = [
            [":", "-n", "1", "env", f"NCCL_HOSTID={rank}", "NCCL_SOCKET_IFNAME=lo", *command] for rank in range(ranks)
        ]
        command = ["mpiexec", *[word for words in each for word in words][1:]]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", output, re.MULTILINE)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1])
    own, options = parser.parse_known_args()
    theirs = np.array(list(pytorch_losses(gpt.parser.parse_args(options))))
    print(f"PyTorch {torch.__version__}: {theirs[0]:.4f} to {theirs[-1]:.4f} in {len(theirs)} steps", flush=True)
    gaps = []
    for ranks in own.ranks:
        ours = np.array(hangsafe_losses(options, ranks))
        gaps.append(np.abs(ours / theirs - 1).max())
        print(f"{ranks} rank(s): {ours[0]:.4f} to {ours[-1]:.4f}, at most {gaps[-1]:.3%} apart", flush=True)
    return int(not all(gap < LIMIT for gap in gaps))


if __name__ == "__main__":
    sys.exit(main())
