"""Fine-tunes a GPT-2 on a text file, and then samples from it. It needs hangsafe's `gpt` extra.

    hangsafe run --on-hang kill --restarts 3 -- python examples/gpt.py book.txt --checkpoints runs/gpt
    hangsafe run -- mpirun -n 4 python examples/gpt.py book.txt --batch 32

A step's batch depends only on the seed and the step's number, and the ranks share it out. So a run goes the same way on
any number of ranks, and after any restart.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import hangsafe as hs
from hangsafe import dist, nn, optim

FILES = ["config.json", "model.safetensors", "tokenizer.json"]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path, help="a file in UTF-8")
parser.add_argument("--model", default="distilbert/distilgpt2", help=f"on the hub, or a folder with {', '.join(FILES)}")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch", type=int, default=16, help="passages in a step, over all the ranks")
parser.add_argument("--context", type=int, default=256, help="tokens in a passage")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--checkpoints", help="a folder to save in, and to resume from")
parser.add_argument("--save-every", type=int, default=100)
parser.add_argument("--log-every", type=int, default=10)
parser.add_argument("--prompt", default="\n", help="the start of the sample")
parser.add_argument("--sample", type=int, default=100, help="how many tokens to add to it")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if hs.cuda.is_available() else "cpu")
parser.add_argument("--seed", type=int, default=0)


def model_folder(name):
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES))


def read_tokens(tokenizer, args):
    try:
        tokens = np.array(tokenizer.encode(args.text.read_text(encoding="utf-8-sig")).ids)
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {args.text} as UTF-8 text: {error}")
    if len(tokens) <= args.context:
        sys.exit(f"{args.text} has {len(tokens)} tokens, and needs more than --context, which is {args.context}")
    return tokens


def passages(tokens, step, args):
    """Each has one token more than the context: the last one's successor."""
    starts = np.random.default_rng([args.seed, step]).integers(0, len(tokens) - args.context, (args.batch, 1))
    return tokens[starts + np.arange(args.context + 1)]


def parameter_groups(model):
    """Biases and norms do not decay."""
    return [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.1},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
    ]


def rate_share(step, args):
    """Up over the first tenth of the steps, and then down."""
    return max(min((step + 1) / (args.steps // 10 + 1), (args.steps - step) / (0.9 * args.steps or 1)), 0)


def main(args):
    dist.init()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if args.batch < 1 or args.batch % ranks:
        parser.error(f"--batch is {args.batch}, and must be a positive multiple of the number of ranks, {ranks}")
    if min(args.context, args.save_every, args.log_every) < 1 or not args.prompt:
        parser.error("--context, --save-every and --log-every must be positive, and --prompt must not be empty")
    on_gpu = args.device == "cuda"
    device = f"cuda:{dist.get_local_rank() % max(hs.cuda.device_count(), 1)}" if on_gpu else "cpu"

    folder = model_folder(args.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = read_tokens(tokenizer, args)
    gpt = hs.models.from_pretrained(folder, dropout=args.dropout).to(device).train()
    model = nn.parallel.DistributedDataParallel(gpt) if ranks > 1 else gpt
    optimizer = optim.AdamW(parameter_groups(gpt), lr=args.lr, betas=(0.9, 0.95))
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_share(step, args))
    hs.manual_seed(args.seed + rank)

    @hs.capture
    def train_step(batch):
        optimizer.zero_grad()
        with hs.autocast("cuda", hs.bfloat16, enabled=on_gpu):
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(gpt.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        return loss.detach()

    done = 0
    if args.checkpoints:
        checkpoints = hs.Checkpoints(args.checkpoints, model=gpt, optimizer=optimizer, scheduler=scheduler)
        done = checkpoints.resume()
    for step in range(done + 1, args.steps + 1):
        loss = train_step(hs.tensor(passages(tokens, step, args)[rank::ranks], device=device))
        if step % args.log_every == 0 or step == args.steps:
            if ranks > 1:
                dist.all_reduce(loss, dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if args.checkpoints and (step % args.save_every == 0 or step == args.steps):
            checkpoints.save(step)
    if args.checkpoints:
        checkpoints.wait()

    if rank == 0 and args.sample:
        prompt = hs.tensor([tokenizer.encode(args.prompt).ids], device=device)
        print(tokenizer.decode(gpt.eval().generate(prompt, args.sample, temperature=0.8, top_k=200)[0].tolist()))


if __name__ == "__main__":
    main(parser.parse_args())
