// The soak: clients on three peered sidecars check every byte, while all of them are killed and frozen at random.
#pragma once

#include <cstdint>
#include <string>

namespace kvside::soak {

struct Plan {
  uint64_t seed = 1;
  uint64_t sidecar_kills = 1000, client_kills = 10000;
  uint64_t tickets = 100000;
  uint64_t seconds = 1800;    // For each of the two parts.
  bool unprotected = false;   // The negative control: leases keep nothing in place.
  bool disk = false;          // The sidecars have a disk tier, whose files are damaged at random.
  bool object_store = false;  // They share an object store, whose files are damaged too.
};

// Prints a line after each round, and the totals. Returns whether every check held.
bool run(const Plan& plan);

namespace tickets {
// Prints its totals. Returns what failed, or nothing.
std::string run(const Plan& plan);
}  // namespace tickets

}  // namespace kvside::soak
