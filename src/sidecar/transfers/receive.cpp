#include "sidecar/transfers/receive.h"

namespace kvside {
namespace {

constexpr size_t kPushesMax = 1024;

// The slices that a side has for these of its indices.
std::string slices_at(const Side& side, std::span<const uint64_t> indices) {
  std::map<uint64_t, kvs_slice> by_index;
  for (size_t piece = 0; piece < side.slice_count(); ++piece) {
    by_index.emplace(side.blocks.empty() ? piece : side.blocks[piece], side.slice(piece));
  }
  std::string slices;
  for (const uint64_t index : indices)
    slices.append(reinterpret_cast<const char*>(&by_index[index]), sizeof(kvs_slice));
  return slices;
}

}  // namespace

Receive::Receive(uint64_t id, Hold& hold, Store& store, Jobs& jobs, Open& open, Open::key_type name, std::string side,
                 Selection whole, Time deadline)
    : Task(id, hold, whole.items(), deadline),
      store_(store),
      jobs_(jobs),
      open_(open),
      name_(std::move(name)),
      side_(std::move(side)),
      whole_(std::move(whole)),
      missing_bytes_(whole_.is_cache() ? items() : 1, whole_.bytes()) {}

Receive::Part Receive::part_of(const Selection& selection) const {
  return {selection.footprint(), selection.first_layer() - whole_.first_layer(),
          selection.is_cache() ? selection.items() : 1, selection.bytes()};
}

Selection Receive::admit(Side asked) const {
  if (parts_.size() >= kPushesMax) throw Error(KVS_LIMIT, "the receive is at its limit of {} pushes", kPushesMax);
  if (const std::string_view own = whole_.space().layout();
      !own.empty() && !asked.layout.empty() && own != asked.layout) {
    throw Error(KVS_LAYOUT_MISMATCH, "the receive has the layout {:?}, not {:?}", own, asked.layout);
  }
  Side side;
  decode(side_, side);
  std::string slices;
  if (!asked.slices.empty()) {
    side.slices = asked.slices;
  } else if (!asked.blocks.empty() && side.slice_count() > 1) {
    side.slices = slices = slices_at(side, asked.blocks);
  }
  if (!asked.blocks.empty()) side.blocks = std::move(asked.blocks);
  if (asked.first_layer != 0 || asked.layer_count != 0) {
    const uint64_t end = whole_.first_layer() + whole_.items();
    if (whole_.is_cache() && (asked.first_layer < whole_.first_layer() || asked.first_layer >= end ||
                              asked.layer_count > end - asked.first_layer)) {
      throw Error(KVS_INVALID, "the push names {} layers from {}, and the receive has layers {} to {}",
                  asked.layer_count, asked.first_layer, whole_.first_layer(), end - 1);
    }
    side.first_layer = asked.first_layer;
    side.layer_count = asked.layer_count != 0 ? asked.layer_count : end - asked.first_layer;
  }

  Selection selection(store_, hold_id().owner, side, Selection::Use::kDestination);
  const Part part = part_of(selection);
  if (const auto outside = selection.first_outside(whole_.footprint())) {
    throw Error(KVS_INVALID, "the push names bytes of index {}, at position {}, that the receive has not opened",
                side.blocks.empty() ? *outside : side.blocks[*outside], *outside);
  }
  for (const Part& earlier : parts_) {
    if (part.first_layer < earlier.first_layer + earlier.layers &&
        earlier.first_layer < part.first_layer + part.layers && overlap(part.footprint, earlier.footprint)) {
      throw Error(KVS_EXISTS, "an earlier push to {:?} had some of these bytes", name_.second);
    }
  }
  return selection;
}

void Receive::take(Selection part, const std::function<Task&(Selection)>& start_pull) {
  Part taken = part_of(part);
  Task& pull = start_pull(std::move(part));
  pull.parent = id();
  taken.pull = pull.id();
  taken.outcome = pull.outcome();
  parts_.push_back(std::move(taken));
  jobs_.wake(id());
}

void Receive::tick(Time now) {
  for (Part& part : parts_) {
    const Outcome& pull = *part.outcome;
    const auto has_landed = [&](size_t layer) {
      return whole_.is_cache() ? pull.statuses[layer] == KVS_OK : pull.status == KVS_OK;
    };
    for (; part.layers_landed < part.layers && has_landed(part.layers_landed); ++part.layers_landed) {
      const uint64_t layer = part.first_layer + part.layers_landed;
      if ((missing_bytes_[layer] -= part.layer_bytes) != 0) continue;
      whole_.is_cache() ? settle(layer, KVS_OK) : settle_rest(KVS_OK);
    }
    if (pull.status == KVS_OK || pull.status == KVS_RUNNING || is_stopping()) continue;
    // While the receive goes on, a pull is cancelled only if its sender has given up or fallen silent.
    fail(pull.status == KVS_CORRUPT ? KVS_CORRUPT : KVS_PEER_FAILED,
         pull.status == KVS_CANCELLED ? "the sender gave up or fell silent" : pull.cause, now);
  }
  Task::tick(now);
  conclude(now);
}

bool Receive::stop(Time now) {
  const auto is_running = [](const Part& part) { return part.outcome->status == KVS_RUNNING; };
  if (const auto found = open_.find(name_); found != open_.end() && found->second == this) {
    open_.erase(found);
    for (const Part& part : parts_) jobs_.deliver(part.pull, [now](Job& pull) { pull.cancel(now); });
  }
  return std::ranges::none_of(parts_, is_running);
}

}  // namespace kvside
