#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/posix.h"
#include "payload/devices.h"
#include "protocol/cluster_key.h"
#include "sidecar/loop/log.h"
#include "sidecar/store/eviction.h"

namespace kvside {

constexpr std::string_view kPrefill = "prefill", kDecode = "decode", kBoth = "both";
// Returns one of those three, or nothing. Letter case does not count.
std::optional<std::string_view> parse_role(std::string_view text);

struct Address {
  // Takes HOST:PORT, with an IPv6 host in brackets.
  static Address parse(const std::string& text);
  [[nodiscard]] std::string text() const;
  bool operator==(const Address& other) const;

  std::string host;
  uint16_t port = 0;
};

// Parses an address to connect to.
Address peer_address(std::string_view text);

constexpr size_t kDisksMax = 32;

struct Config {  // NOLINT(clang-analyzer-optin.performance.Padding): there is only one.
  std::string dir;
  std::string group;
  uint64_t size = 0;
  uint32_t max_objects = 0;
  bool supervise = false;
  bool wipe = false;
  bool free = false;
  Millis lock_wait{5000};
  EvictionPolicy eviction = EvictionPolicy::kLearned;
  Level log_level = Level::kInfo;
  bool logs_json = false;
  std::optional<Address> http;

  std::vector<std::string> disks;
  uint64_t disk_size = 0;    // Of each.
  uint64_t disk_writes = 0;  // Bytes a day, to each. 0 goes by the drive.

  std::string object_store;
  uint64_t object_store_size = 0;

  bool small_pages = false;
  std::string hugetlbfs;
  std::string numa_nodes;

  std::optional<Address> listen;
  std::vector<Address> peers;
  std::string directory, directory_ca;
  std::vector<std::string> operators;
  payload::Transport transport = payload::Transport::kAuto;
  bool encrypts_by_default = false;  // The transport is curve since there is a key, and not since it was named.
  std::vector<std::string> devices;
  uint16_t stream_port = 0;
  uint32_t streams = 1;
  std::string cluster_key;
  bool insecure = false;
  uint64_t peer_limit_bytes = UINT64_MAX;
  uint64_t spill_rate = uint64_t{1} << 30U;  // In bytes a second. With 0, the node is in no pool.
  Millis peer_timeout{1000};
  std::string role{kBoth};

  std::vector<std::string> warnings;  // For the log, once that has started.
};

// Reads --cluster-key. An empty path gives no keys. Throws KVS_INVALID.
ClusterKeys read_cluster_keys(const std::string& path);

// A flag beats a variable, which beats the file. Returns nothing after --help or --version, and throws KVS_INVALID.
std::optional<Config> read_config(int argc, const char* const* argv);
// By the flag or its variable, however wrong the other settings are.
bool asks_for_supervision(int argc, const char* const* argv);

}  // namespace kvside
