#include "sidecar/loop/config.h"

#include <toml++/toml.h>

#include <CLI/CLI.hpp>
#include <boost/algorithm/string.hpp>
#include <charconv>
#include <fstream>
#include <sstream>
#include <thread>

#include "base/bytes.h"
#include "base/manual.h"
#include "base/memory.h"
#include "base/nearest.h"
#include "protocol/key_file.h"

namespace kvside {
namespace {

constexpr uint64_t kDefaultObjectBytes = 4096, kDefaultObjectsMax = 1U << 22U;
constexpr size_t kAddressBytesMax = 300;
constexpr uint32_t kDefaultStreamsLeast = 2, kDefaultStreamsMost = 8, kStreamsMax = 128;
constexpr uint64_t kDiskBytesLeast = 1U << 20U, kDiskBytesMax = uint64_t{1} << 50U;
constexpr uint64_t kObjectStoreBytesLeast = 16U << 20U;
constexpr uint64_t kArenaBytesMax = uint64_t{32} << 40U;
// In an arena this small, one prompt may well be more than half.
constexpr uint64_t kDefaultPeerLimitLeast = 256U << 20U;

constexpr const char* kFooter =
    R"(Each flag is also a variable (KVSIDE_MAX_OBJECTS) and a key of the TOML file (max-objects).

Examples:
  kvsided --size 8GiB
  kvsided --size 64GiB --listen 10.0.0.1:7070 --peer 10.0.0.2:7070 --peer node3:7070 --cluster-key cluster.key
  kvsided --free)";

// The flags that need more than CLI11's conversion.
struct Texts {
  std::string size, listen, http, file, peer_limit, spill_rate, disk_size, disk_writes, object_store_size;
  std::string eviction = "learned", log_level = "info", log_format = "text", transport = "auto";
  std::vector<std::string> peers;
  double lock_wait = 5, peer_timeout = 1;
};

// An empty value is usually a shell variable that was never set, and must not select the default directory. A "~" that
// no shell has expanded would make a directory of that name.
std::string refuse_unexpanded(const std::string& text) {
  if (text == "~" || text.starts_with("~/")) return "only a shell knows ~; write the whole path";
  return text.empty() ? "the value is empty" : "";
}

// CLI::Range would let "nan" pass.
CLI::Validator seconds_from(double least, double most) {
  const auto check = [=](const std::string& text) {
    double seconds = 0;
    const bool fits = CLI::detail::lexical_cast(text, seconds) && seconds >= least && seconds <= most;
    return fits ? "" : fmt::format("takes seconds from {} to {}, not {}", least, most, text);
  };
  return {check, ""};
}

// CLI11 would read "010" as 8.
std::function<std::string(std::string)> whole_number_to(uint64_t most) {
  return [most](const std::string& text) {
    uint64_t count = 0;
    if (*std::from_chars(text.data(), text.data() + text.size(), count).ptr != '\0' || count == 0 || count > most) {
      throw CLI::ValidationError(fmt::format("takes a whole number from 1 to {}, not {}", most, text));
    }
    return std::to_string(count);
  };
}

void add_options(CLI::App& app, Config& config, Texts& texts) {
  const auto option = [&](const std::string& name, auto& value, const char* type, const std::string& help) {
    return app.add_option(name, value, help)->option_text(type)->check(refuse_unexpanded);
  };
  option("--dir", config.dir, "DIR", "Holds the arena and the request socket (default: /dev/shm/kvside)");
  option("--group", config.group, "GROUP", "Let this group's users be clients too (default: as DIR allows)");
  option("--size", texts.size, "SIZE", "Payload bytes of the arena: 64KiB, 8GiB, 8g, or 80% of the memory limit");
  option("--max-objects", config.max_objects, "N", "Evict past this many (default: SIZE / 4KiB, up to 4194304)")
      ->transform(whole_number_to(kObjectsMax));
  option("--disk", config.disks, "DIR",
         "Also write the objects here, and read back what the arena has lost; may repeat")
      ->allow_extra_args(false);
  option("--disk-size", texts.disk_size, "SIZE", "The most that the files take on each --disk");
  option("--disk-writes", texts.disk_writes, "SIZE",
         "The most that is written to each --disk in a day (default: the size of its file system)");
  option("--object-store", config.object_store, "URL",
         "Share the objects with all nodes through s3://BUCKET/PREFIX or file:///FOLDER");
  option("--object-store-size", texts.object_store_size, "SIZE", "The most that all nodes together keep there");
  option("--listen", texts.listen, "HOST:PORT", "Serve peers here; port 0 picks a free one");
  option("--peer", texts.peers, "HOST:PORT", "Pull misses from this sidecar; may repeat")->delimiter(',');
  option("--directory", config.directory, "URL", "Find peers through this Valkey or Redis: redis[s]://HOST:PORT");
  option("--directory-ca", config.directory_ca, "FILE",
         "Check the directory by these certificates (default: the system's)");
  option("--operator", config.operators, "ID", "Obey a cluster-wide flush by the key with this id; may repeat")
      ->delimiter(',');
  option("--cluster-key", config.cluster_key, "FILE",
         "Only nodes with this key are peers, and read the object store; SIGHUP reads it again");
  app.add_flag("--insecure", config.insecure,
               "With no key, serve whoever asks: other hosts, and other users of this one");
  option("--transport", texts.transport, "KIND",
         "curve (encrypted), tcp, rdma, ucx or auto (default: curve with a key, else rdma or tcp)")
      ->transform(
          CLI::IsMember(std::vector<std::string>(payload::kTransportNames.begin(), payload::kTransportNames.end()),
                        CLI::ignore_case));
  option("--devices", config.devices, "NAME,...",
         "Interfaces and RDMA ports for the payload (default: those of --listen)")
      ->delimiter(',');
  config.streams = std::clamp(std::thread::hardware_concurrency() / 2, kDefaultStreamsLeast, kDefaultStreamsMost);
  option("--streams", config.streams, "N",
         "Connections to each peer, and threads for them (default: half the CPUs, 2 to 8)")
      ->transform(whole_number_to(kStreamsMax));
  option("--ucx-port", config.stream_port, "PORT",
         "Serve the payload's streams on this port (default: that of --listen)")
      ->transform(whole_number_to(UINT16_MAX));
  option("--peer-limit", texts.peer_limit, "SIZE",
         "What one peer may lock or push at once (default: half the arena, at least 256MiB)");
  option("--spill-rate", texts.spill_rate, "SIZE",
         "What may spill to peers in a second, or 0 to share no memory with them (default: 1GiB)");
  option("--peer-timeout", texts.peer_timeout, "SECONDS", "A peer this slow counts as silent (default: 1)")
      ->check(seconds_from(0.01, 20));
  option("--role", config.role, "ROLE", "prefill, decode or both (default): which way transfers may go")
      ->transform(CLI::IsMember({"prefill", "decode", "both"}, CLI::ignore_case));
  option("--eviction", texts.eviction, "POLICY", "learned (default) or lru")
      ->transform(CLI::IsMember({"learned", "lru"}, CLI::ignore_case));
  app.add_flag("--small-pages", config.small_pages, "Do not ask for transparent huge pages for the arena");
  option("--hugetlbfs", config.hugetlbfs, "DIR", "Keep a new arena on this hugetlbfs mount");
  option("--numa-nodes", config.numa_nodes, "NODES", "Give each of these NUMA nodes a part of the arena: 0, 0-1, all");
  option("--lock-wait", texts.lock_wait, "SECONDS", "How long a dying predecessor may take (default: 5)")
      ->check(seconds_from(0, 86400));
  option("--log-level", texts.log_level, "LEVEL", "debug, info (default), warning or error")
      ->transform(CLI::IsMember(std::vector<std::string>(kLevelNames.begin(), kLevelNames.end()), CLI::ignore_case));
  option("--log-format", texts.log_format, "FORMAT", "text (default) or json")
      ->transform(CLI::IsMember({"text", "json"}, CLI::ignore_case));
  option("--http", texts.http, "HOST:PORT", "Serve /metrics, /healthz and /readyz here, to whoever asks");
  app.add_flag("--supervise", config.supervise, "Start again after a crash, and keep trying after a failed start");
  app.add_flag("--wipe", config.wipe, "Discard what DIR and --disk hold, and start empty");
  app.add_flag("--free", config.free, "Discard what DIR holds, give its memory back, and exit");
  option("--config", texts.file, "FILE", "A TOML file of further settings")->check(CLI::ExistingFile);
  app.set_version_flag("--version", "kvsided " KVSIDE_VERSION);
  add_generate_option(app);
  app.footer(kFooter);
}

bool is_setting(const CLI::App& app, const CLI::Option* option) {
  return option != nullptr && option != app.get_help_ptr() && option != app.get_version_ptr() &&
         option->get_name() != kGenerateFlag;
}

// Says what a flag or a key of the file may have been meant as.
std::string nearest_setting(const CLI::App& app, std::string_view name, bool is_key) {
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    const std::string& known = option->get_lnames()[0];
    if (!is_key || (is_setting(app, option) && known != "config")) names.push_back(known);
  }
  return fmt::format("the nearest is {}{}", is_key ? "" : "--", nearest(name, names));
}

// A name that is all but one of `known` is refused. Any other may belong to another program, and gets a warning.
void check_unknown_variable(const std::string& name, const std::vector<std::string>& known, Config& config) {
  constexpr double kTypoDistanceMost = 0.25;
  const std::string rest = boost::to_upper_copy(name.substr(kVariablePrefix.size())), meant = nearest(rest, known);
  const std::string message =
      fmt::format("the variable {} is no setting; the nearest is {}{}", printable(name), kVariablePrefix, meant);
  // Kubernetes sets these for each Service whose name starts with "kvside".
  if (boost::contains(name, "_SERVICE_") || boost::contains(name, "_PORT_") || name == "KVSIDE_PORT" ||
      (name.ends_with("_PORT") && own_variables().contains(name.substr(0, name.size() - 4) + "SERVICE_HOST"))) {
    return;
  }
  if (distance_between(rest, meant) <= kTypoDistanceMost) throw Error(KVS_INVALID, "{}", message);
  config.warnings.push_back(message);
}

// CLI11's own envname() does not name the variable in an error, and from version 2.4 on ignores a bad value.
void read_variables(CLI::App& app, Config& config) {
  std::map<std::string, std::string> variables = own_variables();
  std::vector<std::string> known;
  for (CLI::Option* option : app.get_options()) {
    if (!is_setting(app, option)) continue;
    known.push_back(boost::to_upper_copy(boost::replace_all_copy(option->get_lnames()[0], "-", "_")));
    const auto variable = variables.extract(std::string(kVariablePrefix) + known.back());
    if (!variable || option->count() != 0) continue;
    try {
      option->add_result(variable.mapped())->run_callback();
    } catch (const CLI::Error& error) {
      throw Error(KVS_INVALID, "{}: {}", variable.key(), printable(error.what()));
    }
  }
  for (const auto& [name, value] : variables) check_unknown_variable(name, known, config);
}

void add_value(CLI::Option& option, const toml::node& node) {
  if (const auto* list = node.as_array()) {
    for (const toml::node& item : *list) add_value(option, item);
  } else if (const auto text = node.value_exact<std::string>()) {
    option.add_result(*text);
  } else if (const auto flag = node.value_exact<bool>()) {
    // Or disk = false would name a directory.
    if (option.get_expected_min() != 0) {
      throw CLI::ValidationError(option.get_name(), "takes a value, not true or false; leave it out for the default");
    }
    option.add_result(*flag ? "true" : "false");
  } else if (const auto whole = node.value_exact<int64_t>()) {
    option.add_result(std::to_string(*whole));
  } else if (const auto number = node.value_exact<double>()) {
    option.add_result(fmt::to_string(*number));
  } else {
    throw CLI::ValidationError(option.get_name(), "takes a string, a number or a list");
  }
}

void read_file(CLI::App& app, const std::string& path) {
  // toml::parse_file() seeks, so it cannot read a pipe.
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw Error(KVS_INVALID, "cannot read {:?}: {}", path, std::generic_category().message(errno));
  toml::table table;
  try {
    table = toml::parse((std::ostringstream() << file.rdbuf()).str());
  } catch (const toml::parse_error& error) {
    throw Error(KVS_INVALID, "{:?}, line {}: {}; the file is UTF-8, with lines such as size = \"8GiB\"", path,
                error.source().begin.line, plain(error.description()));
  }
  std::set<std::string> seen;
  for (const auto& [key, node] : table) {
    const std::string name = boost::to_lower_copy(boost::replace_all_copy(std::string(key.str()), "_", "-"));
    try {
      CLI::Option* option = app.get_option_no_throw("--" + name);
      if (node.is_table() || node.is_array_of_tables()) {
        throw CLI::ValidationError(std::string(key.str()), "the file has no tables; write each setting at the top");
      }
      if (!is_setting(app, option) || name == "config") {
        throw CLI::ValidationError(std::string(key.str()), "no such setting; " + nearest_setting(app, name, true));
      }
      if (!seen.insert(name).second) throw CLI::ValidationError(name, "set twice");
      if (option->count() != 0) continue;
      add_value(*option, node);
      if (option->count() != 0) option->run_callback();
    } catch (const CLI::Error& error) {
      throw Error(KVS_INVALID, "{:?}, line {}: {}", path, node.source().begin.line, printable(error.what()));
    }
  }
}

uint64_t bytes_of_flag(const char* flag, const std::string& text, uint64_t most = kArenaBytesMax) {
  const std::optional<uint64_t> size = parse_size(text);
  if (!size || *size == 0) throw Error(KVS_INVALID, "{} {:?} is not a size; write 4096, 64KiB or 8GiB", flag, text);
  if (*size > most)
    throw Error(KVS_INVALID, "{} {} is past the limit of {} TiB", flag, format_size(*size), most >> 40U);
  return extent_bytes(*size);
}

// "80%" as a number of bytes, in whole huge pages.
std::string share_of_memory(const std::string& text) {
  constexpr uint64_t kStep = 2U << 20U;
  double percent = 0;
  const char* const rest = std::from_chars(text.data(), text.data() + text.size(), percent).ptr;
  const bool is_share = percent > 0 && percent < 100 && boost::trim_copy(std::string(rest)) == "%";
  if (!is_share) throw Error(KVS_INVALID, "--size {:?} is no share of the memory; write one under 100%", text);
  const auto limit = static_cast<double>(std::min(machine_memory().limit, cgroup_memory().limit));
  return std::to_string(std::max(kStep, static_cast<uint64_t>(limit * percent / 100) / kStep * kStep));
}

std::optional<Address> address_of_flag(const char* flag, const std::string& text) {
  if (text.empty()) return std::nullopt;
  try {
    return Address::parse(text);
  } catch (const Error& error) {
    throw Error(KVS_INVALID, "{} {}", flag, error.what());
  }
}

void set_disk_sizes(Config& config, const Texts& texts) {
  if (config.disks.empty()) {
    if (texts.disk_size.empty() && texts.disk_writes.empty()) return;
    throw Error(KVS_INVALID, "{} needs --disk DIR", texts.disk_size.empty() ? "--disk-writes" : "--disk-size");
  }
  if (config.disks.size() > kDisksMax) throw Error(KVS_INVALID, "--disk may repeat up to {} times", kDisksMax);
  if (texts.disk_size.empty())
    throw Error(KVS_INVALID, "with --disk, --disk-size is needed, such as --disk-size 500GiB");
  const auto bytes_of = [](const char* flag, const std::string& text) {
    const uint64_t bytes = bytes_of_flag(flag, text, kDiskBytesMax);
    if (bytes < kDiskBytesLeast) throw Error(KVS_INVALID, "{} is at least 1 MiB, not {}", flag, text);
    return bytes;
  };
  config.disk_size = bytes_of("--disk-size", texts.disk_size);
  if (!texts.disk_writes.empty()) config.disk_writes = bytes_of("--disk-writes", texts.disk_writes);
}

void set_object_store(Config& config, const Texts& texts) {
  boost::trim(config.object_store);
  if (config.object_store.empty() != texts.object_store_size.empty()) {
    throw Error(KVS_INVALID, "--object-store URL and --object-store-size SIZE need each other");
  }
  if (config.object_store.empty()) return;
  config.object_store_size = bytes_of_flag("--object-store-size", texts.object_store_size, kDiskBytesMax);
  if (config.object_store_size < kObjectStoreBytesLeast)
    throw Error(KVS_INVALID, "--object-store-size is at least 16 MiB, not {}", texts.object_store_size);
}

void check_transport(const Config& config, const std::string& name) {
  const bool is_curve = config.transport == payload::Transport::kCurve;
  if (!config.listen && config.transport != payload::Transport::kAuto && config.transport != payload::Transport::kTcp) {
    throw Error(KVS_INVALID, "--transport {} needs --listen HOST:PORT", name);
  }
  if (is_curve && config.cluster_key.empty()) {
    throw Error(KVS_INVALID, "--transport curve needs --cluster-key FILE; make one with kvctl keygen FILE");
  }
  if (config.stream_port != 0 && (!config.listen || config.listen->port == config.stream_port)) {
    throw Error(KVS_INVALID, "--ucx-port needs --listen HOST:PORT, with another port");
  }
}

void finish(Config& config, const Texts& texts) {
  const auto millis = [](double seconds) { return std::chrono::round<Millis>(std::chrono::duration<double>(seconds)); };
  config.lock_wait = millis(texts.lock_wait);
  config.peer_timeout = millis(texts.peer_timeout);
  config.eviction = texts.eviction == "lru" ? EvictionPolicy::kLru : EvictionPolicy::kLearned;
  config.log_level = parse_level(texts.log_level);
  config.logs_json = texts.log_format == "json";
  config.transport = static_cast<payload::Transport>(std::ranges::find(payload::kTransportNames, texts.transport) -
                                                     payload::kTransportNames.begin());
  config.encrypts_by_default =
      config.transport == payload::Transport::kAuto && !config.cluster_key.empty() && !texts.listen.empty();
  if (config.encrypts_by_default) config.transport = payload::Transport::kCurve;
  config.supervise &= !config.free;
  if (config.free) return;

  if (texts.size.empty()) throw Error(KVS_INVALID, "--size is needed, such as --size 8GiB");
  config.size = bytes_of_flag("--size", texts.size.ends_with('%') ? share_of_memory(texts.size) : texts.size);
  set_disk_sizes(config, texts);
  set_object_store(config, texts);
  config.peer_limit_bytes = texts.peer_limit.empty() ? std::max(config.size / 2, kDefaultPeerLimitLeast)
                                                     : bytes_of_flag("--peer-limit", texts.peer_limit);
  if (!texts.spill_rate.empty())
    config.spill_rate = parse_size(texts.spill_rate) == 0 ? 0 : bytes_of_flag("--spill-rate", texts.spill_rate);
  if (config.max_objects == 0) {
    config.max_objects = std::clamp<uint64_t>(config.size / kDefaultObjectBytes, 1, kDefaultObjectsMax);
  }
  config.listen = address_of_flag("--listen", texts.listen);
  config.http = address_of_flag("--http", texts.http);
  if (texts.peers.size() > KVS_LINKS_MAX) {
    throw Error(KVS_INVALID, "{} peers are past the limit of {} links", texts.peers.size(), KVS_LINKS_MAX);
  }
  for (const std::string& peer : texts.peers) config.peers.push_back(peer_address(peer));
  for (std::string& device : config.devices) boost::trim(device);
  if (!config.listen && !config.peers.empty()) throw Error(KVS_INVALID, "--peer needs --listen HOST:PORT");
  if (!config.listen && !config.directory.empty()) throw Error(KVS_INVALID, "--directory needs --listen HOST:PORT");
  boost::trim(config.directory);
  if (config.directory.empty() && !config.directory_ca.empty()) {
    throw Error(KVS_INVALID, "--directory-ca needs --directory rediss://HOST:PORT");
  }
  for (std::string& id : config.operators) {
    id = boost::to_lower_copy(boost::trim_copy(id));
    if (id.size() != 64 || !boost::all(id, boost::is_xdigit())) {
      throw Error(KVS_INVALID, "--operator takes the 64 hex digits that kvctl keygen shows as a key's id");
    }
  }
  check_transport(config, texts.transport);
}

}  // namespace

std::optional<std::string_view> parse_role(std::string_view text) {
  for (const std::string_view known : {kPrefill, kDecode, kBoth}) {
    if (boost::iequals(known, text)) return known;
  }
  return std::nullopt;
}

bool Address::operator==(const Address& other) const { return port == other.port && boost::iequals(host, other.host); }

Address Address::parse(const std::string& text) {
  Address address;
  const size_t colon = text.rfind(':');
  address.host = text.substr(0, colon);
  const bool in_brackets = address.host.starts_with('[') && address.host.ends_with(']');
  if (in_brackets) address.host = address.host.substr(1, address.host.size() - 2);
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + (colon + 1), end, address.port);
  if (colon == std::string::npos || error != std::errc() || stop != end || address.host.empty() ||
      !boost::all(address.host, boost::is_alnum() || boost::is_any_of(in_brackets ? ":.%" : ".-_*"))) {
    throw Error(KVS_INVALID, "{:?} is not an address; write HOST:PORT, such as 10.0.0.1:7070 or [::1]:7070", text);
  }
  return address;
}

Address peer_address(std::string_view text) {
  if (text.size() > kAddressBytesMax) {
    throw Error(KVS_INVALID, "an address of {} bytes is past the limit of {}", text.size(), kAddressBytesMax);
  }
  Address address = Address::parse(boost::trim_copy(std::string(text)));
  if (address.port == 0) throw Error(KVS_INVALID, "the peer {:?} needs a port other than 0", text);
  return address;
}

std::string Address::text() const {
  return host.find(':') != std::string::npos ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port);
}

ClusterKeys read_cluster_keys(const std::string& path) {
  if (path.empty()) return {};
  const KeyFile file(path, "--cluster-key");
  if (file.is_public) log(Level::kWarning, "every user can read {:?}; chmod 600 it", path);
  ClusterKeys keys;
  for (const std::string& key : file.keys) keys.push_back(std::make_shared<ClusterKey>(key));
  return keys;
}

bool asks_for_supervision(int argc, const char* const* argv) {
  CLI::App app;
  bool is_asked = false;
  app.allow_extras()->set_help_flag();
  app.add_flag("--supervise", is_asked)->envname("KVSIDE_SUPERVISE");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Error&) {
    return false;
  }
  return is_asked;
}

std::optional<Config> read_config(int argc, const char* const* argv) {
  CLI::App app("Holds this node's KV cache in shared memory, and moves it between nodes.", "kvsided");
  Config config;
  Texts texts;
  add_options(app, config, texts);
  if (answer_completion(app, std::vector<std::string>(argv + std::min(argc, 1), argv + argc))) return std::nullopt;
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ExtrasError&) {
    const std::string word = app.remaining().front();
    throw Error(KVS_INVALID, "{:?} is no flag; {}", word, nearest_setting(app, word.substr(0, word.find('=')), false));
  } catch (const CLI::Error& error) {
    throw Error(KVS_INVALID, "{}; see kvsided --help", printable(error.what()));
  }
  read_variables(app, config);
  if (!texts.file.empty()) read_file(app, texts.file);
  finish(config, texts);
  return config;
}

}  // namespace kvside
