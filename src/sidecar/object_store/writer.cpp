#include "sidecar/object_store/writer.h"

#include <cstring>

namespace kvside::object_store {
namespace {

constexpr size_t kUploadsMax = 8;
constexpr Millis kWriterPatience{15'000};
// A pack waits this long for more objects. It is a small share of the store, and of what the backlog may pin.
constexpr Millis kGathering{2000};
constexpr uint64_t kPackBytesMax = uint64_t{256} << 20U, kPacksInStore = 32, kPacksInArena = 32;
constexpr uint64_t kBacklogShare = 4, kObjectsInStore = 16;

// The bytes of a pack: its sealed index, and then each object.
class PackStream {
 public:
  struct Plan {
    std::string name, sealed_index;
    Key key;
    std::vector<std::string_view> objects;
  };

  explicit PackStream(std::shared_ptr<const Plan> plan) : plan_(std::move(plan)), rest_(plan_->sealed_index) {
    if (plan_->key.id() != 0) cipher_.emplace(plan_->key, plan_->name, Cipher::Way::kEncrypt);
  }

  void fill(std::span<char> room) {
    while (!room.empty()) {
      while (rest_.empty()) begin_next();
      const std::string_view part = rest_.substr(0, room.size());
      is_secret_ ? cipher_->apply(part, room.data()) : (void)part.copy(room.data(), part.size());
      rest_.remove_prefix(part.size());
      room = room.subspan(part.size());
    }
  }

 private:
  void begin_next() {
    if (std::exchange(is_secret_, false)) {
      tag_ = cipher_->make_tag();
      rest_ = {tag_.data(), tag_.size()};
      return;
    }
    is_secret_ = cipher_.has_value();
    if (cipher_) cipher_->begin(next_);
    rest_ = plan_->objects.at(next_++);
  }

  std::shared_ptr<const Plan> plan_;
  std::string_view rest_;
  size_t next_ = 0;
  bool is_secret_ = false;  // Whether `rest_` is of an object that is to be encrypted.
  std::optional<Cipher> cipher_;
  Cipher::Tag tag_{};
};

}  // namespace

Writer::Writer(Context& context, Scanner& scanner, std::span<char> arena, const Records& records)
    : context_(context),
      objects_(context.store.objects),
      scanner_(scanner),
      arena_(arena),
      pack_bytes_(std::min({kPackBytesMax, context.catalog.capacity() / kPacksInStore, arena.size() / kPacksInArena})),
      backlog_(context.store, records, kBacklogShare),
      is_taken_(records.objects.all().size()),
      channel_(context.reactor, context.bucket, kUploadsMax, kWriterPatience) {}

void Writer::offer(Slot slot) {
  if (backlog_.has(slot) || is_taken_[slot] || !is_wanted(slot)) return;
  const bool fits = objects_[slot].size <= std::min(kObjectBytesMax, context_.catalog.capacity() / kObjectsInStore);
  if (!fits || !backlog_.add(slot)) ++context_.counters.writes_dropped;
}

void Writer::withdraw(Slot slot, Departure why) {
  if (backlog_.remove(slot) && (why == Departure::kEvicted || why == Departure::kToDisk))
    ++context_.counters.writes_dropped;
}

void Writer::give_up(NamespaceId flushed) {
  if (const auto draft = open_.find(namespace_slot(flushed)); draft != open_.end()) draft->second.due = Time::min();
}

// A node that has not obeyed a flush which the store knows of may hold what was flushed.
bool Writer::is_wanted(Slot slot) const {
  if (objects_[slot].state != State::kLive || !backlog_.is_wanted(slot)) return false;
  if (objects_[slot].key().ends_with(KVS_PRIVATE_KEY_ENDING)) return false;
  if (context_.catalog.flushes.empty()) return true;
  const std::string_view space = context_.store.namespaces.at(objects_[slot].space)->name();
  return context_.orders.issued_ms(space) >= context_.catalog.flushed_ms(tag_of(space));
}

Catalog::Totals Writer::coming() const {
  Catalog::Totals all = uploading_;
  if (!closed_.empty() && channel_.pending() < kUploadsMax) count(all, name_of(closed_.front()), 1);
  return all;
}

Time Writer::tick(bool may_write, bool is_hurried, Time now) {
  may_write = may_write && channel_.is_open(now);
  const bool is_settling = backlog_.settle(may_write);
  if (!may_write) {
    close_drafts(true, now);
    if (!closed_.empty()) {
      release(closed_.front().slots, true);
      closed_.pop_front();
      return now;
    }
    return is_settling ? now : channel_.is_open(now) ? Time::max() : channel_.opens_at();
  }
  const bool has_more = gather(now);
  const Time due = close_drafts(is_hurried && !has_more, now);
  if (closed_.empty() || channel_.pending() >= kUploadsMax ||
      !context_.catalog.fits(context_.catalog.totals() + coming())) {
    return has_more || is_settling ? now : due;
  }
  upload(std::move(closed_.front()));
  closed_.pop_front();
  return now;
}

// ---- Making packs ----

bool Writer::gather(Time now) {
  for (size_t taken = 0; taken < kChangesPerSlice && !backlog_.ready().empty(); ++taken) {
    const Slot slot = backlog_.ready().front();
    backlog_.take(slot);
    is_taken_[slot] = true;
    const auto draft = open_.try_emplace(objects_[slot].space, Draft{.due = now + kGathering}).first;
    draft->second.slots.push_back(slot);
    draft->second.bytes += objects_[slot].size;
    if (draft->second.bytes >= pack_bytes_ || draft->second.slots.size() == kPackObjectsMax)
      closed_.push_back(std::move(open_.extract(draft).mapped()));
  }
  return !backlog_.ready().empty();
}

// The drafts of many namespaces may take all that the backlog can pin. The largest then goes as it is.
Time Writer::close_drafts(bool is_hurried, Time now) {
  if (backlog_.is_full() && closed_.empty() && channel_.pending() < kUploadsMax / 2 && !open_.empty())
    std::ranges::max_element(open_, {}, [](const auto& open) { return open.second.bytes; })->second.due = now;
  Time next = Time::max();
  for (auto draft = open_.begin(); draft != open_.end();) {
    if (is_hurried || draft->second.due <= now) {
      closed_.push_back(std::move(open_.extract(draft++).mapped()));
    } else {
      next = std::min(next, draft++->second.due);
    }
  }
  return next;
}

// Only its sizes are set.
FileName Writer::name_of(const Draft& draft) const {
  const uint64_t key = context_.keyring.current_id(), objects = draft.slots.size();
  return {.key = key, .objects = objects, .bytes = index_bytes(objects) + draft.bytes + objects * stored_bytes(0, key)};
}

// An engine stores several prompts a part at a time. Here each prompt's parts come together.
std::vector<Slot> Writer::in_runs(std::span<const Slot> slots) const {
  std::unordered_map<Slot, size_t> run_ending_in;
  std::vector<std::pair<size_t, size_t>> places;
  for (size_t index = 0; index < slots.size(); ++index) {
    const auto parent = run_ending_in.extract(objects_.eviction().parent_of(slots[index]));
    places.emplace_back(run_ending_in[slots[index]] = parent ? parent.mapped() : index, index);
  }
  std::ranges::sort(places);
  std::vector<Slot> sorted;
  sorted.reserve(slots.size());
  for (const auto& [run, index] : places) sorted.push_back(slots[index]);
  return sorted;
}

// ---- Uploading ----

void Writer::upload(Draft draft) {
  std::erase_if(draft.slots, [&](Slot slot) {
    if (is_wanted(slot)) return false;
    draft.bytes -= objects_[slot].size;
    release({&slot, 1}, false);
    return true;
  });
  if (draft.slots.empty()) return;
  const NamespaceRecord& space = *context_.store.namespaces.at(objects_[draft.slots.front()].space);
  FileName name = name_of(draft);
  name.unix_ms = last_unix_ms_ = std::max(unix_ms(), last_unix_ms_ + 1);
  name.random = random_id();
  name.tag = tag_of(space.name());
  name.epoch = context_.orders.issued_ms(space.name());

  const auto index = std::make_shared<PackIndex>(PackIndex{std::string(space.name()), std::string(space.layout())});
  const auto plan = std::make_shared<PackStream::Plan>(PackStream::Plan{name.text(), "", context_.keyring.current()});
  for (const Slot slot : in_runs(draft.slots)) {
    const ObjectRecord& object = objects_[slot];
    index->records.push_back({id_of(name.tag, object.key()), static_cast<uint32_t>(object.size), object.checksum});
    plan->objects.emplace_back(arena_.data() + object.offset, object.size);
  }
  const auto work = [plan, index, size = name.bytes](Bucket& bucket, Tether& tether) {
    plan->sealed_index = plan->key.seal(index->encode(), plan->name);
    const auto open = [plan] {
      return [stream = std::make_shared<PackStream>(plan)](std::span<char> room) { stream->fill(room); };
    };
    bucket.put(plan->name, {size, open}, tether);
  };
  count(uploading_, name, 1);
  scanner_.note_demand();
  channel_.post(work, [this, name, index, draft = std::move(draft)](kvs_status status) {
    count(uploading_, name, -1);
    if (status == KVS_OK) {
      context_.counters.bytes_written += draft.bytes;
      context_.catalog.open(context_.catalog.add(name), *index);
      // A flush has overtaken the pack.
      if (context_.catalog.is_flushed(name)) scanner_.hurry();
    }
    release(draft.slots, status != KVS_OK);
  });
}

void Writer::release(std::span<const Slot> slots, bool again) {
  for (const Slot slot : slots) {
    const bool is_live = objects_[slot].state == State::kLive;
    is_taken_[slot] = false;
    backlog_.release(slot);
    if (again && is_live) offer(slot);
  }
}

}  // namespace kvside::object_store
