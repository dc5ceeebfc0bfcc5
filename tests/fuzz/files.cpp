// The files that kvside reads: a cache's records, and traces.
#include <fcntl.h>

#include <sstream>

#include "kvctl/replay/trace_file.h"
#include "node.h"
#include "shm/hash.h"

namespace kvside::fuzz {
namespace {

// The parts of the `records` file that a small cache uses, from record 1 of each table. An input is one of these.
struct Image {
  struct Namespace {
    std::array<char, offsetof(NamespaceRecord, name_bytes) + 8> head;
    std::array<char, 8> layout;
  };

  uint32_t max_objects;
  uint32_t reseals;  // Odd: every seal is made right, so that damage gets past them to the checks behind.
  RecordsHeader header;
  std::array<SessionRecord, 2> sessions;
  std::array<Namespace, 3> namespaces;
  std::array<HoldRecord, 5> holds;
  std::array<ObjectRecord, 10> objects;
};

// Calls visit(part of the image, the place of that part in the file).
template <class Visit>
void for_each_part(Image& image, const Mapping& file, const Visit& visit) {
  visit(image.header, file.data());
  visit(image.sessions, file.data() + kSessionsOffset);
  for (size_t i = 0; i < image.namespaces.size(); ++i) {
    NamespaceRecord& record = file.at<NamespaceRecord>(kNamespacesOffset)[i + 1];
    visit(image.namespaces[i].head, &record);
    visit(image.namespaces[i].layout, record.layout_bytes.data());
  }
  visit(image.holds, file.data() + kHoldsOffset + sizeof(HoldRecord));
  visit(image.objects, file.data() + kObjectsOffset + sizeof(ObjectRecord));
}

// As docs/format.md gives them. If that were wrong, the seeds would lose their records.
void reseal(const Mapping& file, const Image& image) {
  const std::span spaces(file.at<NamespaceRecord>(kNamespacesOffset), image.namespaces.size() + 1);
  for (NamespaceRecord& space : spaces) {
    if (space.name_size <= KVS_NAMESPACE_BYTES_MAX) space.seal = identity(space.id, space.name());
    if (space.layout_size <= KVS_LAYOUT_BYTES_MAX) space.layout_seal = identity(space.id, space.layout());
  }
  for (HoldRecord& hold : std::span(file.at<HoldRecord>(kHoldsOffset) + 1, image.holds.size())) {
    hold.seal = hash_value(hold.description, 0);
  }
  for (ObjectRecord& object : std::span(file.at<ObjectRecord>(kObjectsOffset) + 1, image.objects.size())) {
    if (object.space >= spaces.size() || object.key_size > KVS_KEY_BYTES_MAX) continue;
    const std::string fields = bytes_of(object.serial) + bytes_of(object.offset) + bytes_of(object.size);
    object.seal = identity(spaces[object.space].id, fields + std::string(object.key()));
  }
}

void write_cache(Image image, const Paths& paths) {
  constexpr uint64_t kObjectRecords = 128;
  std::filesystem::create_directories(paths.dir);
  resize_file(open_file(paths.arena, O_RDWR | O_CREAT), kArenaBytes);
  const Fd records = open_file(paths.records, O_RDWR | O_CREAT | O_TRUNC);
  resize_file(records, kObjectsOffset + kObjectRecords * sizeof(ObjectRecord));
  const Mapping file(records, Access::kWrite);
  for_each_part(image, file, [](const auto& part, void* place) { std::memcpy(place, &part, sizeof part); });
  if (image.reseals % 2 != 0) reseal(file, image);
}

// Uses whatever the node has adopted.
void use_all(Node& node) {
  for (const char* topic : {"stats", "namespaces", "sessions", "leases", "caches"})
    node.call({.verb = "report", .topic = topic});
  for (const auto& [id, hold] : std::map(node.store.holds.all())) {
    node.ask(encode(Request{.verb = "hello", .session = id.owner, .version = kProtocolVersion}));
    node.ask(encode(Request{.verb = hold.about.kind == HoldKind::kLease ? "result" : "commit",
                            .session = id.owner,
                            .checksums = std::vector<uint64_t>(std::clamp<size_t>(hold.entries.size(), 1, 1000) - 1),
                            .target = id.id}));
  }
  const Request lock{.verb = "lock", .id = 2, .session = kOwnSession, .namespaces = list({"a"}), .keys = list({"k0"})};
  node.call({.verb = "hello", .session = kOwnSession, .version = kProtocolVersion});
  node.ask(encode(lock));
  node.ask(encode(Request{.verb = "list", .namespaces = list({"a"})}));
}

bool run_records(std::string_view input) {
  Image image{};
  input.copy(reinterpret_cast<char*>(&image), sizeof image);
  Config config = fresh_config();
  config.wipe = false;
  config.max_objects = image.max_objects % 200 + 1;
  write_cache(image, Paths(config.dir));
  std::optional<Node> node;
  try {
    node.emplace(config);
  } catch (const Error& error) {
    require(std::string_view(error.what()).ends_with("--wipe discards it"), "a refusal names its remedy");
    return false;
  }
  const bool is_valid = node->directory.records().damaged == 0 && node->store.objects.totals().objects != 0;
  use_all(*node);
  if (image.reseals % 4 >= 2) {
    node.emplace(config);
    require(node->directory.records().damaged == 0, "one start repairs all damage");
  }
  node->require_whole();
  return is_valid;
}

std::vector<std::string> record_seeds() {
  Node node;
  for (const Request& request : busy_day()) node.call(request);
  // A lease that takes two records, and whose owner is dead.
  const std::vector<kvs_bytes> keys(HoldRecord::kEntries + 1, as_bytes("k2"));
  const NamespaceId space = node.store.namespaces.find("a", "");
  node.store.lock({kDeadSession, 1}, {{&space, 1}, keys}, 0);

  Image image{};
  const Mapping file(open_file(node.directory.paths().records, O_RDONLY), Access::kRead);
  for_each_part(image, file, [](auto& part, const void* place) { std::memcpy(&part, place, sizeof part); });
  std::vector<std::string> seeds;
  for (; image.reseals < 4; ++image.reseals, image.max_objects += 5) seeds.push_back(bytes_of(image));
  return seeds;
}

bool run_traces(std::string_view input) {
  std::istringstream given{std::string(input)};
  kvctl::Trace trace;
  try {
    trace = kvctl::parse_trace(given);
  } catch (const Error& error) {
    const std::string_view cause = error.what();
    require(cause.starts_with("line ") && cause.find('\n') == std::string_view::npos, "a refusal names its line");
    return false;
  }
  std::stringstream written;
  kvctl::write_trace(trace, written);
  require(kvctl::parse_trace(written) == trace, "a trace survives writing");
  return true;
}

std::vector<std::string> trace_seeds() {
  std::ostringstream written;
  kvctl::write_trace({{0, 1, 2}, {}, {UINT64_MAX}}, written);
  return {written.str(),
          "\xEF\xBB\xBF{\"at\": -1.5e3, \"who\": [\"\\u00e9\", null, true], \"hash_ids\": [7, 8]}\r\n \r\n"};
}

}  // namespace

constexpr Target kRecords{"records", run_records, record_seeds};
constexpr Target kTraces{"traces", run_traces, trace_seeds};

}  // namespace kvside::fuzz
