// The task that opens some memory to pushes. Each push becomes a pull of one part of that memory, and no two parts
// overlap.
#pragma once

#include "sidecar/loop/task.h"
#include "sidecar/transfers/selection.h"

namespace kvside {

class Receive final : public Task {
 public:
  // The receives that take pushes, by the names of their namespace and their own, so that a flush hides none.
  using Open = std::map<std::pair<std::string, std::string>, Receive*>;

  // `side` is the encoded side that `whole` was made from.
  Receive(uint64_t id, Hold& hold, Store& store, Jobs& jobs, Open& open, Open::key_type name, std::string side,
          Selection whole, Time deadline);

  void start(Time /*now*/) { open_.emplace(name_, this); }
  void tick(Time now) override;

  // The part that a push asks for. Throws if the part is not inside the whole, or overlaps an earlier push.
  [[nodiscard]] Selection admit(Side asked) const;
  // Starts the pull that writes that part, and follows it.
  void take(Selection part, const std::function<Task&(Selection)>& start_pull);
  [[nodiscard]] std::string_view kind() const override { return "receive"; }

 private:
  struct Part {
    std::vector<payload::Range> footprint;
    // These count layers of the whole. Anything but a cache has one layer.
    uint64_t first_layer, layers, layer_bytes;
    uint64_t pull = 0;
    std::shared_ptr<const Outcome> outcome;
    uint64_t layers_landed = 0;
  };

  [[nodiscard]] Part part_of(const Selection& selection) const;
  bool stop(Time now) override;
  [[nodiscard]] std::string waiting_for() const override { return fmt::format("a push to {:?}", name_.second); }

  Store& store_;
  Jobs& jobs_;
  Open& open_;
  Open::key_type name_;
  std::string side_;
  Selection whole_;
  std::vector<Part> parts_;
  std::vector<uint64_t> missing_bytes_;  // For each layer.
};

}  // namespace kvside
