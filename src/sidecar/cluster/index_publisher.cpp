#include "sidecar/cluster/index_publisher.h"

#include <set>
#include <sstream>

#include "sidecar/loop/log.h"

namespace kvside {
namespace {

constexpr int kBeatsInALife = 10;
constexpr size_t kBacklogMax = size_t{1} << 18U, kHintsInABatch = 1024;
// Changes gather for this long after a batch. Meanwhile the store's thread has nobody to wake.
constexpr Millis kGathering{2};

// Renews one member and expires others, by the server's clock. It returns whether this one was missing, the version of
// the list, and the list unless the caller has that version.
constexpr const char* kBeatScript = R"(
local nodes, expiry, version = unpack(KEYS)
local number, about, life, known, fresh = unpack(ARGV)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local changed = redis.call('HGET', nodes, number) ~= about
local joined = redis.call('HSET', nodes, number, about)
redis.call('ZADD', expiry, now + life, number)
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', expiry, 0, now)) do
  redis.call('ZREM', expiry, gone)
  redis.call('HDEL', nodes, gone)
  changed = true
end
if changed or redis.call('EXISTS', version) == 0 then redis.call('SET', version, fresh) end
local current = redis.call('GET', version)
return {joined, current, current ~= known and redis.call('HGETALL', nodes) or {}}
)";

}  // namespace

std::optional<Member> Member::parse(const std::string& text) {
  Member member;
  std::string address, state;
  if (std::istringstream words(text); !(words >> address >> member.role >> std::hex >> member.incarnation >> state))
    return std::nullopt;
  try {
    member.address = peer_address(address);
  } catch (const Error&) {
    return std::nullopt;
  }
  member.role = parse_role(member.role).value_or("");
  member.is_draining = state != "serving";
  return member;
}

IndexPublisher::IndexPublisher(const ValkeyServer& server, Member self, Millis timeout)
    : self_(std::move(self)),
      valkey_(server, timeout),
      interval_(timeout),
      number_(node_number(self_.address)),
      thread_([this] { run(); }) {}

IndexPublisher::~IndexPublisher() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  woken_.notify_one();
  thread_.join();
}

void IndexPublisher::describe(Member self) {
  const std::lock_guard lock(mutex_);
  self_ = std::move(self);
  must_beat_ = true;
  woken_.notify_one();
}

void IndexPublisher::tell(const Changes& changes) {
  const std::lock_guard lock(mutex_);
  for (const auto& [hint, is_stored] : changes) {
    if (backlog_.size() < kBacklogMax) backlog_[hint] = is_stored;
  }
  has_overflowed_ |= backlog_.size() >= kBacklogMax;
  woken_.notify_one();
}

IndexPublisher::State IndexPublisher::state() const {
  const std::lock_guard lock(mutex_);
  State state = state_;
  state.backlog += backlog_.size();
  return state;
}

void IndexPublisher::run() {
  std::unique_lock lock(mutex_);
  bool lacks_hints = true;
  for (Time next_beat; !is_stopping_;) {
    Backlog batch = std::exchange(backlog_, {});
    const bool beats = std::exchange(must_beat_, false) || Clock::now() >= next_beat;
    const Member self = self_;
    lacks_hints |= std::exchange(has_overflowed_, false);
    state_.backlog = batch.size() + failed_.size();
    lock.unlock();

    bool is_up = false;
    // A shard that refuses writes may be resting at the time of the beat, so replies since the last beat count too.
    const Time previous_beat = next_beat - interval_;
    if (beats) {
      const bool has_beaten = beat(self, kBeatsInALife * interval_, lacks_hints);
      is_up = check_parts(lacks_hints) && has_beaten;
      next_beat = Clock::now() + interval_;
      batch.merge(std::exchange(failed_, {}));
    }
    send(batch);
    if (failed_.size() > kBacklogMax) {
      failed_ = {};
      lacks_hints = true;
    }

    lock.lock();
    state_.backlog = failed_.size();
    if (beats) {
      state_.is_up = is_up && failed_.empty();
      state_.is_answering = valkey_.last_reply() >= previous_beat;
      state_.shards = valkey_.guides();
      const std::string trouble = state_.is_up ? "" : valkey_.trouble();
      if (std::exchange(state_.trouble, trouble) != trouble) {
        log(state_.is_up ? Level::kInfo : Level::kWarning, "the directory is {}{}",
            state_.is_up ? "up" : "away: ", trouble);
      }
      if (state_.is_up && std::exchange(lacks_hints, false)) ++state_.refills;
    }
    if (beats || batch.size() >= kHintsInABatch) news.raise();
    lock.unlock();
    std::this_thread::sleep_for(kGathering);
    lock.lock();
    woken_.wait_until(lock, next_beat, [&] { return is_stopping_ || must_beat_ || !backlog_.empty(); });
  }
  const Member self = self_;
  const bool is_up = state_.is_up;
  lock.unlock();
  if (is_up) beat(self, Millis::zero(), lacks_hints);
}

// Others remove the hints of a node that is no member, so one that joins must send them again. The beat that joins may
// be one whose reply was lost, so a gap as long as a member's life counts as a join too.
bool IndexPublisher::beat(const Member& self, Millis life, bool& lacks_hints) {
  const Valkey::Command command{kMembersPart,
                                {"EVAL", kBeatScript, "3", members_key(), Valkey::key(kMembersPart, "expiry"),
                                 Valkey::key(kMembersPart, "version"), number_, self.text(),
                                 std::to_string(life.count()), version_, std::to_string(random_id())}};
  const Time sent = Clock::now();
  const Valkey::Answer answer = std::move(valkey_.run({&command, 1}).front());
  if (!answer || answer->size() < 2) return false;
  lacks_hints |= (*answer)[0] != "0" || Clock::now() >= member_until_;
  member_until_ = sent + life;
  if (std::exchange(version_, (*answer)[1]) == version_) return true;
  auto members = std::make_shared<Members>();
  for (size_t word = 2; word + 1 < answer->size(); word += 2) {
    if (auto member = Member::parse((*answer)[word + 1])) members->emplace((*answer)[word], std::move(*member));
  }
  const std::lock_guard lock(mutex_);
  state_.members = std::move(members);
  return true;
}

// Each part has a random mark, which changes when its shard is emptied. One part of each shard is enough to look at.
bool IndexPublisher::check_parts(bool& lacks_hints) {
  std::vector<Valkey::Command> commands;
  std::set<std::string> shards;
  const std::string fresh = std::to_string(random_id());
  ++next_part_;
  for (size_t step = 0; step < Valkey::kParts; ++step) {
    const size_t part = (next_part_ + step) % Valkey::kParts;
    if (!shards.insert(valkey_.shard_of(part)).second && !marks_.at(part).empty()) continue;
    commands.push_back({part, {"SETNX", Valkey::key(part, "mark"), fresh}});
    commands.push_back({part, {"GET", Valkey::key(part, "mark")}});
  }
  const std::vector<Valkey::Answer> answers = valkey_.run(commands);
  bool is_whole = true, was_emptied = false;
  for (size_t index = 1; index < answers.size(); index += 2) {
    std::string& mark = marks_.at(commands[index].part);
    const bool is_known = answers[index] && answers[index]->size() == 1;
    is_whole &= is_known;
    was_emptied |= is_known && !mark.empty() && mark != answers[index]->front();
    if (is_known) mark = answers[index]->front();
  }
  if (!was_emptied) return is_whole;
  // The refill must come after all the new marks are known, or each of those would start another.
  lacks_hints = true;
  marks_.fill("");
  return check_parts(lacks_hints);
}

void IndexPublisher::send(const Backlog& batch) {
  const std::string life = std::to_string(kHintLife.count());
  for (auto next = batch.begin(); next != batch.end();) {
    std::vector<Valkey::Command> commands;
    std::vector<Backlog::const_iterator> causes;
    for (; next != batch.end() && commands.size() < 2 * kHintsInABatch; ++next) {
      const auto [hint, is_stored] = *next;
      failed_.erase(hint);
      commands.push_back({part_of(hint), {is_stored ? "SADD" : "SREM", hint_key(hint), number_}});
      if (is_stored) commands.push_back({part_of(hint), {"EXPIRE", hint_key(hint), life}});
      causes.resize(commands.size(), next);
    }
    const std::vector<Valkey::Answer> answers = valkey_.run(commands);
    uint64_t done = 0;
    for (size_t index = 0; index < answers.size(); ++index) {
      if (!answers[index]) failed_.insert(*causes[index]);
      if (answers[index] && (index == 0 || causes[index] != causes[index - 1])) ++done;
    }
    const std::lock_guard lock(mutex_);
    state_.updates += done;
    if (is_stopping_) return;
  }
}

}  // namespace kvside
