// A blocking client of Valkey or Redis, single or in cluster mode. hiredis speaks the protocol; the version in Debian
// 12 has neither TLS nor redirections, so those two are here.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <span>

#include "sidecar/loop/config.h"

struct ssl_ctx_st;

namespace kvside {

struct ValkeyServer {
  // Takes redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]. Throws KVS_INVALID, and never repeats the password.
  ValkeyServer(const std::string& url, const std::string& ca_file);

  Address address;
  std::string user, password, database;
  std::shared_ptr<ssl_ctx_st> tls;
};

class Valkey {
 public:
  // Keys are dealt into parts by a hash tag, so that one redirection finds the shard of a whole part.
  static constexpr size_t kParts = 256;
  static std::string key(size_t part, std::string_view name);

  using Words = std::vector<std::string>;
  struct Command {
    size_t part;
    Words words;
  };
  // All the strings and numbers of a reply, in their order; or nothing, if the command failed.
  using Answer = std::optional<Words>;

  Valkey(ValkeyServer server, Millis timeout);
  ~Valkey();

  // Takes one round trip, to all shards at once. A command may run twice.
  std::vector<Answer> run(std::span<const Command> commands);
  // "" until a shard has served the part.
  [[nodiscard]] const std::string& shard_of(size_t part) const { return shards_.at(part); }
  // The shards that can be asked where a part is. Another client can learn them with add_guides().
  [[nodiscard]] const std::deque<std::string>& guides() const { return guides_; }
  void add_guides(const std::deque<std::string>& shards);
  // When a shard last sent a reply, even a refusal.
  [[nodiscard]] Time last_reply() const { return last_reply_; }
  // Why the latest command that failed did so.
  [[nodiscard]] const std::string& trouble() const { return trouble_; }

 private:
  class Connection;
  struct Errand {
    size_t command;
    bool is_asking;  // The command's hash slot is migrating to this shard.
  };
  using Errands = std::map<std::string, std::vector<Errand>>;  // By shard.

  [[nodiscard]] std::string route(size_t part) const;
  void send(const std::string& shard, std::span<const Errand> errands, std::span<const Command> commands);
  void pass_over(const std::string& shard);
  void fail(const std::string& shard, std::string_view cause, Time began);

  ValkeyServer server_;
  Millis timeout_;
  std::array<std::string, kParts> shards_;
  std::map<std::string, std::unique_ptr<Connection>> connections_;
  std::deque<std::string> guides_{server_.address.text()};  // The first is asked. The given address always stays.
  std::map<std::string, Time> resting_;
  Time last_reply_ = Time::min();
  std::string trouble_;
};

}  // namespace kvside
