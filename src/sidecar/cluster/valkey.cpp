#include "sidecar/cluster/valkey.h"

#include <hiredis/hiredis.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <uriparser/Uri.h>

#include <boost/algorithm/string.hpp>
#include <cstring>

#include "base/bytes.h"
#include "net/address.h"

namespace kvside {
namespace {

constexpr size_t kRedirectionsMax = 4, kCauseBytesShown = 200;
// The back-off after a failure. After a slow failure it is twice that failure's duration, so a dead shard takes at most
// a third of the time.
constexpr Millis kShardRest{100};

std::string unescaped(std::string text) {
  text.resize(uriUnescapeInPlaceA(text.data()) - text.data());
  return text;
}

std::string_view tls_trouble() {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "it hung up, or did not answer in time";
}

Address address_of(const std::string& host, const std::string& port) {
  return peer_address((host.find(':') != std::string::npos ? "[" + host + "]" : host) + ":" + port);
}

// A redirection ends in HOST:PORT with no brackets, and with no host if that is the same.
std::string redirected_to(const std::string& error, const std::string& from) {
  const std::string place = error.substr(error.rfind(' ') + 1), host = place.substr(0, place.rfind(':'));
  return address_of(host.empty() ? Address::parse(from).host : host, place.substr(place.rfind(':') + 1)).text();
}

// The server hangs up after these; or it has become a replica, and its name may lead to the new primary by now.
bool ends_connection(std::string_view error) {
  return error.starts_with("DENIED ") || error.starts_with("ERR max number of clients") ||
         error.starts_with("READONLY ");
}

void flatten(const redisReply& reply, Valkey::Words& words) {
  if (reply.type == REDIS_REPLY_INTEGER) words.push_back(std::to_string(reply.integer));
  if (reply.str != nullptr) words.emplace_back(reply.str, reply.len);
  for (const redisReply* element : std::span(reply.element, reply.elements)) flatten(*element, words);
}

}  // namespace

ValkeyServer::ValkeyServer(const std::string& url, const std::string& ca_file) {
  UriUriA uri{};
  const std::unique_ptr<UriUriA, decltype(&uriFreeUriMembersA)> owner(
      uriParseSingleUriA(&uri, url.c_str(), nullptr) == URI_SUCCESS ? &uri : nullptr, uriFreeUriMembersA);
  const auto text = [&](const UriTextRangeA& range) { return owner ? std::string(range.first, range.afterLast) : ""; };
  const std::string scheme = boost::to_lower_copy(text(uri.scheme)), port = text(uri.portText),
                    who = text(uri.userInfo);
  if (owner && uri.pathHead != nullptr) database = text(uri.pathHead->text);
  const bool has_tls = scheme == "rediss" || scheme == "valkeys";
  if (!(has_tls || scheme == "redis" || scheme == "valkey") || text(uri.hostText).empty() ||
      uri.pathHead != uri.pathTail || !boost::all(database, boost::is_digit()) || uri.query.first != nullptr ||
      uri.fragment.first != nullptr) {
    throw Error(KVS_INVALID,
                "--directory is not redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]; "
                "in a password, write signs such as @, / and # as %40, %2F and %23");
  }
  address = address_of(text(uri.hostText), port.empty() ? "6379" : port);
  const size_t colon = who.find(':');
  password = unescaped(who.substr(colon + 1));
  if (colon != std::string::npos) user = unescaped(who.substr(0, colon));

  if (!has_tls && !ca_file.empty()) throw Error(KVS_INVALID, "--directory-ca needs a rediss:// directory");
  if (!has_tls) return;
  tls.reset(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  if (!tls || (ca_file.empty() ? SSL_CTX_set_default_verify_paths(tls.get())
                               : SSL_CTX_load_verify_file(tls.get(), ca_file.c_str())) != 1) {
    throw Error(KVS_INVALID, "--directory-ca {:?} cannot be read as PEM certificates", ca_file);
  }
  SSL_CTX_set_verify(tls.get(), SSL_VERIFY_PEER, nullptr);
}

// Every call throws once the connection is no good.
class Valkey::Connection {
 public:
  using Reply = std::unique_ptr<redisReply, decltype(&freeReplyObject)>;

  Connection(const ValkeyServer& server, const Address& address, Millis timeout) {
    const timeval limit{timeout.count() / 1000, timeout.count() % 1000 * 1000};
    context_.reset(redisConnectWithTimeout(address.host.c_str(), address.port, limit));
    if (!context_) throw std::bad_alloc();
    if (context_->err != 0 || redisSetTimeout(context_.get(), limit) != REDIS_OK)
      throw Error(KVS_SYSTEM, "{}", context_->errstr);
    // A shard that is announced by its IP address must have the certificate of the host name in --directory.
    if (server.tls) start_tls(*server.tls, is_numeric(address.host) ? server.address.host : address.host);
    if (!server.password.empty())
      call(server.user.empty() ? Words{"AUTH", server.password} : Words{"AUTH", server.user, server.password});
    if (!server.database.empty()) call({"SELECT", server.database});
  }

  void queue(const Words& words) {
    std::vector<const char*> starts;
    std::vector<size_t> sizes;
    for (const std::string& word : words) {
      starts.push_back(word.data());
      sizes.push_back(word.size());
    }
    char* command = nullptr;
    const auto size = redisFormatCommandArgv(&command, static_cast<int>(words.size()), starts.data(), sizes.data());
    if (size < 0) throw std::bad_alloc();
    unsent_.append(command, size);
    redisFreeCommand(command);
  }

  void flush() {
    for (std::string_view rest = unsent_; !rest.empty();) {
      rest.remove_prefix(checked(tls_ ? SSL_write(tls_.get(), rest.data(), static_cast<int>(rest.size()))
                                      : ::send(context_->fd, rest.data(), rest.size(), MSG_NOSIGNAL)));
    }
    unsent_.clear();
  }

  Reply receive() {
    void* reply = nullptr;
    while (redisReaderGetReply(context_->reader, &reply) == REDIS_OK) {
      if (reply != nullptr) return {static_cast<redisReply*>(reply), freeReplyObject};
      std::array<char, 16384> bytes;  // NOLINT(cppcoreguidelines-pro-type-member-init)
      const size_t size = checked(tls_ ? SSL_read(tls_.get(), bytes.data(), bytes.size())
                                       : recv(context_->fd, bytes.data(), bytes.size(), 0));
      redisReaderFeed(context_->reader, bytes.data(), size);
    }
    throw Error(KVS_INVALID, "it is no Valkey or Redis: {}", printable(context_->reader->errstr));
  }

  bool has_served = false;  // The connection has had a reply that was not an error.

 private:
  void start_tls(SSL_CTX& settings, const std::string& host) {
    tls_.reset(SSL_new(&settings));
    if (!tls_) throw std::bad_alloc();
    if (!is_numeric(host))
      SSL_ctrl(tls_.get(), SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name, const_cast<char*>(host.c_str()));
    if (SSL_set1_host(tls_.get(), host.c_str()) == 1 && SSL_set_fd(tls_.get(), context_->fd) == 1 &&
        SSL_connect(tls_.get()) == 1)
      return;
    const std::string_view cause = tls_trouble();
    const auto verdict = SSL_get_verify_result(tls_.get());
    throw Error(KVS_DENIED, "TLS failed: {}", verdict != X509_V_OK ? X509_verify_cert_error_string(verdict) : cause);
  }

  void call(const Words& words) {
    queue(words);
    flush();
    const Reply reply = receive();
    if (reply->type != REDIS_REPLY_ERROR) return;
    // Some errors quote the command's arguments.
    const std::string_view error = reply->str;
    throw Error(KVS_DENIED, "it refused {}: {}", words[0], printable(error.substr(0, error.find(", with args"))));
  }

  [[nodiscard]] size_t checked(ssize_t moved) const {
    if (moved > 0) return moved;
    if (tls_) throw Error(KVS_SYSTEM, "TLS failed: {}", tls_trouble());
    throw Error(KVS_SYSTEM, "{}", moved < 0 && errno == EAGAIN ? "it did not answer in time" : "it hung up");
  }

  std::unique_ptr<redisContext, decltype(&redisFree)> context_{nullptr, redisFree};
  std::unique_ptr<SSL, decltype(&SSL_free)> tls_{nullptr, SSL_free};
  std::string unsent_;
};

Valkey::Valkey(ValkeyServer server, Millis timeout) : server_(std::move(server)), timeout_(timeout) {}
Valkey::~Valkey() = default;

std::string Valkey::key(size_t part, std::string_view name) { return fmt::format("kvside1:{{{:02x}}}:{}", part, name); }

std::string Valkey::route(size_t part) const { return shards_.at(part).empty() ? guides_.front() : shards_.at(part); }

void Valkey::add_guides(const std::deque<std::string>& shards) {
  for (const std::string& shard : shards) {
    if (std::ranges::count(guides_, shard) == 0) guides_.push_back(shard);
  }
}

void Valkey::pass_over(const std::string& shard) {
  if (guides_.front() == shard) std::rotate(guides_.begin(), guides_.begin() + 1, guides_.end());
}

void Valkey::send(const std::string& shard, std::span<const Errand> errands, std::span<const Command> commands) {
  if (!connections_.contains(shard)) {
    auto made = std::make_unique<Connection>(server_, Address::parse(shard), timeout_);
    connections_[shard] = std::move(made);
    add_guides({shard});
  }
  Connection& connection = *connections_[shard];
  for (const Errand& errand : errands) {
    if (errand.is_asking) connection.queue({"ASKING"});
    connection.queue(commands[errand.command].words);
  }
  connection.flush();
}

void Valkey::fail(const std::string& shard, std::string_view cause, Time began) {
  const Time now = Clock::now();
  trouble_ = fmt::format("{}: {}", shard, cause);
  // A connection that has only grown stale gets a successor at once.
  const auto lost = connections_.extract(shard);
  if (lost && lost.mapped()->has_served && now - began < kShardRest) return;
  resting_[shard] = now + std::max<Clock::duration>(kShardRest, 2 * (now - began));
  std::ranges::replace(shards_, shard, "");
  pass_over(shard);
  if (shard != server_.address.text()) std::erase(guides_, shard);
}

std::vector<Valkey::Answer> Valkey::run(std::span<const Command> commands) {
  std::vector<Answer> answers(commands.size());
  std::erase_if(resting_, [now = Clock::now()](const auto& rest) { return rest.second <= now; });
  if (resting_.contains(guides_.front())) pass_over(guides_.front());
  Errands next;
  for (size_t index = 0; index < commands.size(); ++index) next[route(commands[index].part)].push_back({index, false});

  const auto take = [&](const std::string& shard, const Errand& errand, const redisReply& reply) {
    std::string& place = shards_.at(commands[errand.command].part);
    last_reply_ = Clock::now();
    if (reply.type != REDIS_REPLY_ERROR) {
      connections_[shard]->has_served = true;
      if (place.empty() && !errand.is_asking) place = shard;
      return flatten(reply, answers[errand.command].emplace());
    }
    const std::string error = reply.str;
    if (ends_connection(error)) throw Error(KVS_DENIED, "{}", printable(error.substr(0, kCauseBytesShown)));
    const bool has_moved = error.starts_with("MOVED "), is_moving = error.starts_with("ASK ");
    if (has_moved) place = redirected_to(error, shard);
    if (has_moved || is_moving) return next[redirected_to(error, shard)].push_back({errand.command, is_moving});
    trouble_ = fmt::format("{}: {}", shard, printable(error.substr(0, kCauseBytesShown)));
    // A shard that has left the cluster says this of every part, so the next command asks another shard.
    if (!error.starts_with("CLUSTERDOWN ")) return;
    place.clear();
    pass_over(shard);
  };
  for (size_t hop = 0; hop <= kRedirectionsMax && !next.empty(); ++hop) {
    Errands errands = std::exchange(next, {});
    const auto with_each = [&](const auto& step) {
      for (auto& [shard, list] : errands) {
        const Time began = Clock::now();
        try {
          if (!list.empty() && !resting_.contains(shard)) step(shard, list);
        } catch (const Error& error) {
          fail(shard, error.what(), began);
          for (const Errand& errand : std::exchange(list, {})) {
            if (!answers[errand.command]) next[route(commands[errand.command].part)].push_back({errand.command, false});
          }
        }
      }
    };
    with_each([&](const std::string& shard, std::span<const Errand> list) { send(shard, list, commands); });
    with_each([&](const std::string& shard, std::span<const Errand> list) {
      for (const Errand& errand : list) {
        if (errand.is_asking) connections_[shard]->receive();
        take(shard, errand, *connections_[shard]->receive());
      }
    });
  }
  return answers;
}

}  // namespace kvside
