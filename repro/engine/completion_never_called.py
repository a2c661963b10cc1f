"""An async op hands on its `done`, and nobody calls it."""

# repro expect: stalled completion-missing
# repro says: "fetch"

import hangsafe as hs

requests = []  # the thread that was to serve these was never started
weights = hs.engine.Var("weights")
hs.engine.push_async(requests.append, writes=[weights], name="fetch")  # blamed
weights.wait()
