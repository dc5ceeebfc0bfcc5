// Messages to and from msgpack. Parsing goes through a visitor, because msgpack's own unpack() allocates whatever a
// header claims.
#include <algorithm>
#include <array>
#include <msgpack.hpp>
#include <variant>

#include "base/error.h"
#include "protocol/changes.h"

namespace kvside {
namespace {

using Numbers = std::vector<uint64_t>;
using Strings = std::vector<kvs_bytes>;

// Bounds the time that one message can take to skip.
constexpr size_t kValuesMax = size_t{2} * KVS_OBJECTS_MAX;

struct Field {
  std::string_view name;
  std::variant<std::monostate, uint64_t*, bool*, std::string_view*, Numbers*, Strings*> value;
  bool is_text = false;  // Sent as str, not bin. Either is accepted.
};

auto fields_of(Request& request) {
  return std::to_array<Field>({{"verb", &request.verb, true},
                               {"id", &request.id},
                               {"session", &request.session},
                               {"release", &request.release},
                               {"target", &request.target},
                               {"namespaces", &request.namespaces},
                               {"layouts", &request.layouts},
                               {"keys", &request.keys},
                               {"each", &request.each},
                               {"local", &request.local},
                               {"ram", &request.ram},
                               {"peek", &request.peek},
                               {"timeout_ms", &request.timeout_ms},
                               {"parent", &request.parent},
                               {"unchained", &request.unchained},
                               {"sizes", &request.sizes},
                               {"checksums", &request.checksums},
                               {"owner", &request.owner},
                               {"indices", &request.indices},
                               {"first", &request.first},
                               {"at_least", &request.at_least},
                               {"topic", &request.topic, true},
                               {"version", &request.version},
                               {"oldest_version", &request.oldest_version},
                               {"pid", &request.pid},
                               {"name", &request.name},
                               {"source", &request.source},
                               {"destination", &request.destination},
                               {"peers", &request.peers, true},
                               {"address", &request.address, true},
                               {"role", &request.role, true},
                               {"force", &request.force},
                               {"streamed", &request.streamed},
                               {"layers", &request.layers},
                               {"tensors", &request.tensors},
                               {"blocks", &request.blocks},
                               {"block_bytes", &request.block_bytes},
                               {"order", &request.order},
                               {"queue", &request.queue},
                               {"ticket", &request.ticket},
                               {"wait_ms", &request.wait_ms},
                               {"flags", &request.flags},
                               {"depth", &request.depth},
                               {"deliveries", &request.deliveries},
                               {"sources", &request.sources},
                               {"places", &request.places},
                               {"stream", &request.stream},
                               {"sequence", &request.sequence},
                               {"value", &request.value},
                               {"pinned", &request.pinned},
                               {"orders", &request.orders},
                               {"cut", &request.cut},
                               {"remote", &request.remote},
                               {"optional", &request.optional},
                               {"transport", &request.transport, true},
                               {"data_bytes", &request.data_bytes},
                               {"near", &request.near}});
}

auto fields_of(Reply& reply) {
  return std::to_array<Field>({{"id", &reply.id},
                               {"status", &reply.status},
                               {"error", &reply.error, true},
                               {"incarnation", &reply.incarnation},
                               {"arena_id", &reply.arena_id},
                               {"arena_bytes", &reply.arena_bytes},
                               {"extents", &reply.extents},
                               {"count", &reply.count},
                               {"found", &reply.found},
                               {"ranks", &reply.ranks},
                               {"each", &reply.each},
                               {"shortfall", &reply.shortfall},
                               {"namespace_ids", &reply.namespace_ids},
                               {"layouts", &reply.layouts},
                               {"statuses", &reply.statuses},
                               {"keys", &reply.keys},
                               {"next", &reply.next},
                               {"json", &reply.json, true},
                               {"version", &reply.version},
                               {"ucx_port", &reply.ucx_port},
                               {"software", &reply.software, true},
                               {"proof", &reply.proof, true},
                               {"secret", &reply.secret},
                               {"items", &reply.items},
                               {"cause", &reply.cause, true},
                               {"role", &reply.role, true},
                               {"layers", &reply.layers},
                               {"tensors", &reply.tensors},
                               {"sizes", &reply.sizes},
                               {"ticket", &reply.ticket},
                               {"namespaces", &reply.namespaces},
                               {"state", &reply.state},
                               {"queue_id", &reply.queue_id},
                               {"flags", &reply.flags},
                               {"tickets", &reply.tickets},
                               {"stream", &reply.stream},
                               {"sequence", &reply.sequence},
                               {"changes", &reply.changes},
                               {"declined", &reply.declined},
                               {"orders", &reply.orders},
                               {"ttls", &reply.ttls},
                               {"transport", &reply.transport, true},
                               {"hosts", &reply.hosts, true},
                               {"data", &reply.data}});
}

auto fields_of(Side& side) {
  return std::to_array<Field>({{"peer", &side.peer, true},
                               {"target", &side.target},
                               {"namespace", &side.space},
                               {"layout", &side.layout},
                               {"keys", &side.keys},
                               {"cache", &side.cache},
                               {"receive", &side.receive},
                               {"blocks", &side.blocks},
                               {"slices", &side.slices},
                               {"first_layer", &side.first_layer},
                               {"layer_count", &side.layer_count}});
}

auto fields_of(TicketInfo& info) {
  return std::to_array<Field>({{"id", &info.id},
                               {"request", &info.request},
                               {"member", &info.member},
                               {"header", &info.header},
                               {"cause", &info.cause, true},
                               {"sequence", &info.sequence},
                               {"ttl_ms", &info.ttl_ms},
                               {"deliveries", &info.deliveries},
                               {"path", &info.path}});
}

auto fields_of(Changes& changes) {
  return std::to_array<Field>({{"stream", &changes.stream},
                               {"sequence", &changes.sequence},
                               {"namespaces", &changes.namespaces},
                               {"kinds", &changes.kinds},
                               {"causes", &changes.causes},
                               {"spaces", &changes.spaces},
                               {"keys", &changes.keys},
                               {"parents", &changes.parents},
                               {"sizes", &changes.sizes}});
}

class Writer {
 public:
  // With `tail_bytes`, the frame ends in the head of a field `tail`, and the caller appends that field's bytes.
  std::string pack(std::span<const Field> fields, std::string_view tail = "", size_t tail_bytes = 0) {
    size_t count = tail_bytes != 0 ? 1 : 0;
    size_t bytes = kHeadMax + count * (kHeadMax + tail.size() + kHeadMax);
    for (const Field& field : fields) {
      const size_t most = std::visit([](auto value) { return most_bytes(value); }, field.value);
      if (most == 0) continue;
      ++count;
      bytes += kHeadMax + field.name.size() + kHeadMax + most;
    }
    std::string frame;
    frame.reserve(bytes + tail_bytes);
    frame.resize(bytes);
    end_ = frame.data();
    packer_.pack_map(count);
    for (const Field& field : fields) std::visit([&](auto value) { add(field, value); }, field.value);
    if (tail_bytes != 0) {
      put(tail, true);
      packer_.pack_bin(tail_bytes);
    }
    frame.resize(end_ - frame.data());
    return frame;
  }

  // What the packer calls.
  void write(const char* data, size_t size) { end_ = std::copy_n(data, size, end_); }

 private:
  static constexpr size_t kHeadMax = 9;  // The longest that msgpack makes a number, or the head of anything else.

  // Each is 0 for a field that is left out.
  static size_t most_bytes(std::monostate /*none*/) { return 0; }
  static size_t most_bytes(const uint64_t* number) { return *number != 0 ? 1 : 0; }
  static size_t most_bytes(const bool* flag) { return *flag ? 1 : 0; }
  static size_t most_bytes(const std::string_view* text) { return text->size(); }
  static size_t most_bytes(const Numbers* numbers) { return numbers->size() * kHeadMax; }
  static size_t most_bytes(const Strings* strings) {
    size_t bytes = 0;
    for (const kvs_bytes string : *strings) bytes += kHeadMax + string.size;
    return bytes;
  }

  void put(uint64_t number, bool /*is_text*/) { packer_.pack_uint64(number); }
  void put(bool flag, bool /*is_text*/) { packer_.pack(flag); }
  void put(kvs_bytes bytes, bool is_text) { put(as_view(bytes), is_text); }
  void put(std::string_view bytes, bool is_text) {
    is_text ? packer_.pack_str(bytes.size()) : packer_.pack_bin(bytes.size());
    write(bytes.data(), bytes.size());
  }
  template <class T>
  void put(const std::vector<T>& list, bool is_text) {
    packer_.pack_array(list.size());
    for (const T& item : list) put(item, is_text);
  }

  void add(const Field& /*field*/, std::monostate /*none*/) {}
  template <class T>
  void add(const Field& field, T* value) {
    if constexpr (requires { value->empty(); }) {
      if (value->empty()) return;
    } else if (!*value) {
      return;
    }
    put(field.name, true);
    put(*value, field.is_text);
  }

  char* end_ = nullptr;
  msgpack::packer<Writer> packer_{*this};
};

// Depth 1 is inside the message's map, and depth 2 inside a list.
class Parser : public msgpack::null_visitor {
 public:
  Parser(std::span<const Field> fields, size_t frame_bytes) : fields_(fields), frame_bytes_(frame_bytes) {}

  bool visit_nil() { return (depth_ == 1 && !at_name_) || other(); }
  bool visit_boolean(bool flag) { return set<bool>(flag) || other(); }
  bool visit_positive_integer(uint64_t number) { return append<Numbers>(number) || set<uint64_t>(number) || other(); }
  bool visit_negative_integer(int64_t /*number*/) { return other(); }
  bool visit_float32(float /*number*/) { return other(); }
  bool visit_float64(double /*number*/) { return other(); }
  bool visit_ext(const char* /*data*/, uint32_t /*size*/) { return other(); }
  bool visit_str(const char* data, uint32_t size) { return visit_bin(data, size); }
  bool visit_bin(const char* data, uint32_t size) {
    if (append<Strings>(kvs_bytes{data, size})) return true;
    if (!at_name_) return set<std::string_view>(std::string_view(data, size)) || other();
    const auto known = std::ranges::find(fields_, std::string_view(data, size), &Field::name);
    field_ = known != fields_.end() ? *known : Field{};
    at_name_ = false;
    return true;
  }

  bool start_array(uint32_t count) {
    if (!start_list<Numbers>(count) && !start_list<Strings>(count)) other();
    return enter(count);
  }
  bool start_map(uint32_t count) {
    if (depth_ != 0) other();
    return enter(size_t{2} * count);
  }
  bool start_map_key() {
    at_name_ = depth_ == 1;
    return true;
  }
  bool end_array() { return leave(); }
  bool end_map() { return leave(); }

  [[noreturn]] static void parse_error(size_t /*parsed*/, size_t offset) {
    throw Error(KVS_INVALID, "the message is not msgpack, at byte {}", offset);
  }
  [[noreturn]] static void insufficient_bytes(size_t /*parsed*/, size_t /*offset*/) {
    throw Error(KVS_INVALID, "the message is cut short");
  }

 private:
  template <class T>
  [[nodiscard]] T* target(unsigned depth) const {
    T* const* value = std::get_if<T*>(&field_.value);
    return value != nullptr && depth_ == depth && !at_name_ ? *value : nullptr;
  }
  template <class T>
  bool set(T value) {
    T* place = target<T>(1);
    if (place != nullptr) *place = value;
    return place != nullptr;
  }
  template <class List>
  bool append(typename List::value_type value) {
    List* list = target<List>(2);
    if (list != nullptr) list->push_back(value);
    return list != nullptr;
  }
  template <class List>
  bool start_list(uint32_t count) {
    List* list = target<List>(1);
    if (list == nullptr) return false;
    if (count > KVS_KEYS_MAX) {
      throw Error(KVS_LIMIT, "{} {} are past the limit of {} a request", count, field_.name, KVS_KEYS_MAX);
    }
    list->clear();
    list->reserve(std::min<size_t>(count, frame_bytes_));
    return true;
  }

  // A value that nothing above took. That is right only inside an unknown field.
  bool other() const {
    if (depth_ == 0) throw Error(KVS_INVALID, "the message is not a map");
    if (at_name_) throw Error(KVS_INVALID, "the name of a field is not a string");
    if (!field_.name.empty()) throw Error(KVS_INVALID, "the field {:?} has the wrong type", field_.name);
    return true;
  }
  bool enter(size_t values) {
    if (++depth_ > kNestingMax) throw Error(KVS_LIMIT, "the message is past the limit of {} levels", kNestingMax);
    values_ += values;
    if (values_ > kValuesMax) throw Error(KVS_LIMIT, "the message is past the limit of {} values", kValuesMax);
    return true;
  }
  bool leave() {
    --depth_;
    return true;
  }

  std::span<const Field> fields_;
  size_t frame_bytes_;
  Field field_;
  unsigned depth_ = 0;
  size_t values_ = 0;
  bool at_name_ = false;
};

void parse(std::string_view frame, std::span<const Field> fields) {
  if (frame.size() > kMessageBytesMax) {
    throw Error(KVS_LIMIT, "a message of {} bytes is past the limit of 8 MiB", frame.size());
  }
  Parser parser(fields, frame.size());
  size_t parsed = 0;
  if (!msgpack::parse(frame.data(), frame.size(), parsed, parser) || parsed != frame.size()) {
    throw Error(KVS_INVALID, "the frame is not one msgpack map");
  }
}

}  // namespace

// One list of fields serves both directions, and the writer only reads through it.
std::string encode(const Request& request) { return Writer().pack(fields_of(const_cast<Request&>(request))); }
std::string encode(const Reply& reply) { return Writer().pack(fields_of(const_cast<Reply&>(reply))); }
std::string encode_before_extents(const Reply& reply, size_t extents) {
  return Writer().pack(fields_of(const_cast<Reply&>(reply)), "extents", extents * sizeof(Extent));
}
std::string encode(const Side& side) { return Writer().pack(fields_of(const_cast<Side&>(side))); }
std::string encode(const TicketInfo& info) { return Writer().pack(fields_of(const_cast<TicketInfo&>(info))); }
std::string encode(const Changes& changes) { return Writer().pack(fields_of(const_cast<Changes&>(changes))); }

void decode(std::string_view frame, Request& request) { parse(frame, fields_of(request)); }

void decode(std::string_view frame, Side& side) {
  if (frame.empty()) throw Error(KVS_INVALID, "the request lacks a side of its transfer");
  parse(frame, fields_of(side));
}

void decode(std::string_view frame, TicketInfo& info) {
  if (frame.empty()) throw Error(KVS_INVALID, "the message lacks its ticket");
  parse(frame, fields_of(info));
}

void decode(std::string_view frame, Changes& changes) {
  parse(frame, fields_of(changes));
  const std::array lengths{changes.causes.size(), changes.spaces.size(), changes.keys.size(), changes.parents.size(),
                           changes.sizes.size()};
  if (std::ranges::any_of(lengths, [&](size_t length) { return length != changes.kinds.size(); }) ||
      std::ranges::any_of(changes.spaces, [&](uint64_t index) { return index >= changes.namespaces.size(); })) {
    throw Error(KVS_INVALID, "the lists of an event message do not agree");
  }
}

void decode(std::string_view frame, Reply& reply) {
  parse(frame, fields_of(reply));
  // A newer sidecar may know more reasons. They must still be values of the enum.
  for (uint64_t* status : {&reply.status, &reply.shortfall}) *status = to_status(*status);
  if (reply.extents.size() % sizeof(Extent) != 0) throw Error(KVS_INVALID, "the extents are cut short");
}

}  // namespace kvside
