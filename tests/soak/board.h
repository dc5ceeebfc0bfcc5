// What the soak's processes share. Any of them can die at any instruction, so every field changes by one store.
#pragma once

#include <array>
#include <atomic>
#include <random>
#include <string>

namespace kvside::soak {

constexpr size_t kNodes = 3, kWorkers = 9;  // Worker i uses node i % kNodes.
constexpr size_t kRanks = 2;                // Only the last rank's objects are ever removed or flushed.
constexpr size_t kDepth = 8;                // Keys in a chain.
constexpr uint64_t kArenaBytes = 8U << 20U;
// The chains of a tight round are several times an arena. All those of a roomy round take a third of one.
constexpr uint32_t kTightChains = 64, kRoomyChains = 1024;
inline constexpr std::array kNamespaces{"rank0", "rank1"};

enum Count : size_t {
  kSidecarKills,
  kPointKills,
  kSidecarFreezes,
  kClientKills,
  kHolderKills,
  kClientFreezes,
  kCommits,
  kRoomyCommits,
  kChecked,
  kBytesChecked,
  kPulled,
  kFromDisk,
  kDiskDamage,
  kFromObjectStore,
  kObjectStoreDamage,
  kPushed,
  kSpilled,
  kLayersPulled,
  kLayersPushed,
  kLookups,
  kJoins,
  kPartialUnlocks,
  kRemoves,
  kTimeouts,
  // Each of the rest fails the soak.
  kWrongBytes,
  kWrongLookups,
  kLostCommits,
  kWrongAnswers,
  kCounts,
};

// Some neighbouring keys of one chain, in the first `ranks` namespaces.
struct Stretch {
  uint32_t chain;
  uint8_t first, keys;
  uint16_t ranks;
};

struct Board {
  struct Worker {
    std::atomic<uint64_t> steps;
    std::atomic<bool> is_holding, is_parked;
  };
  // A lease for others to join. `seal` is a hash of the rest, since its writer may be killed or overtaken.
  struct Offer {
    std::atomic<uint64_t> session, lease, stretch, seal;
  };
  struct Node {
    std::atomic<uint64_t> answers;
    Offer offer;
    // In a roomy round, a bit for each key whose commit this node has acknowledged.
    std::array<std::array<std::atomic<uint8_t>, kRanks>, kRoomyChains> acknowledged;
  };
  struct Round {
    uint64_t number = 0;
    bool is_roomy = false;
    std::atomic<bool> is_over;
    std::atomic<uint32_t> chains;  // That are in use so far.
    std::array<Worker, kWorkers> workers;
    std::array<Node, kNodes> nodes;
  };

  std::array<std::atomic<uint64_t>, kCounts> counts;
  Round round;
};

struct Site {
  std::string dir, address;
};
using Sites = std::array<Site, kNodes>;

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}
  uint64_t below(uint64_t limit) { return engine_() % limit; }
  bool one_in(uint64_t odds) { return below(odds) == 0; }

 private:
  std::mt19937_64 engine_;
};

// Does random work until the round is over. It then releases what it holds, and waits to be killed.
[[noreturn]] void work(Board& board, size_t worker, const Sites& sites, uint64_t seed);
// Reads every object of the round that the node holds, and looks for those that it must hold.
void audit(Board& board, size_t node, const Sites& sites);

}  // namespace kvside::soak
