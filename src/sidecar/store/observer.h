// How other parts of the sidecar learn which objects a lock would find.
#pragma once

#include <boost/intrusive/list.hpp>
#include <functional>
#include <span>

#include "shm/format.h"

namespace kvside {

struct Arrival;

// After kToDisk, which is an eviction too, a lock still finds the object.
enum class Departure : uint8_t { kRemoved, kEvicted, kToDisk, kExpired, kFlushed };

// Link one into Objects::observers. It leaves by unlink(), or by its own or the store's end.
//
// It hears of live objects only: not of reservations, caches or tickets' headers, nor of what a restart finds. The
// calls come in the middle of a change, so they must be quick and must not throw. They may read the object's record and
// its namespace's, and must not change the store, except that stored() and used() may pin their objects.
class Observer : public boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
 public:
  Observer() = default;
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer() = default;

  virtual void stored(Slot slot, const Arrival& arrival) = 0;
  // A lock has hit these, in the order of their chain. Some may be kNoSlot.
  virtual void used(std::span<const Slot> /*slots*/) {}
  // Once for each object. With kFlushed it has missed since flushed(), and the same name and key may be stored again.
  virtual void removed(Slot slot, Departure why) = 0;
  // The same for an object that only the disk had.
  virtual void lost(const NamespaceRecord& /*space*/, std::string_view /*key*/, Departure /*why*/, uint64_t /*size*/) {}
  // All objects of the namespace miss from now on.
  virtual void flushed(const NamespaceRecord& space) = 0;
};

using Observers = boost::intrusive::list<Observer, boost::intrusive::constant_time_size<false>>;

// An object that a lock would find.
struct Sighting {
  const NamespaceRecord& space;
  std::string_view key;
  uint64_t size;
  uint32_t checksum;
  Slot slot;  // kNoSlot if only the disk has it.
};
using Visit = std::function<void(const Sighting&)>;

// What became of a remove or a flush in a lower tier.
struct TierRemoval {
  uint64_t objects = 0;  // The objects that only this tier had.
  bool has_ended = false;
  std::string error;  // If it is empty at the end, no restart brings the objects back.
};

// What the store knows of the disk tier.
class LowerTier {
 public:
  LowerTier() = default;
  LowerTier(const LowerTier&) = delete;
  LowerTier& operator=(const LowerTier&) = delete;
  virtual ~LowerTier() = default;

  [[nodiscard]] virtual bool has(NamespaceId space, std::string_view key) const = 0;
  // Looks at up to `most` places from `first` on, and returns where to go on. That is below 2^63, and 0 at the end.
  [[nodiscard]] virtual uint64_t walk(uint64_t first, size_t most, const Visit& visit) const = 0;
};

}  // namespace kvside
