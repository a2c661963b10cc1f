// Makes the order of a set the same in each run. `object.__hash__` goes by the address, which differs between the run
// that finds a hang and the one that replays it.
#pragma once

namespace hangsafe::explore {

// From now on, in classes that are yet to be made, instances are numbered as they are first hashed. Needs the GIL.
void hash_by_order();

}  // namespace hangsafe::explore
