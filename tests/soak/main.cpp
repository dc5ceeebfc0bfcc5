#include <CLI/CLI.hpp>

#include "rig/sidecar.h"
#include "soak.h"

int main(int argc, char** argv) try {
  kvside::soak::Plan plan;
  std::string transport = "tcp";
  CLI::App app("Checks every byte on three sidecars, while they and their clients are killed and frozen.", "soak");
  app.option_defaults()->always_capture_default();
  const auto add = [&](const char* name, uint64_t& value, const char* help) {
    app.add_option(name, value, help)->check(CLI::Range(uint64_t{0}, uint64_t{UINT32_MAX}).description(""));
  };
  add("--seed", plan.seed, "Of every random choice");
  add("--sidecar-kills", plan.sidecar_kills, "Go on until this many");
  add("--client-kills", plan.client_kills, "And until this many");
  add("--tickets", plan.tickets, "Then send this many through queues, with more kills");
  add("--seconds", plan.seconds, "Fail if either takes longer");
  app.add_option("--transport", transport, "Between the sidecars")->check(CLI::IsMember({"tcp", "curve", "ucx"}));
  app.add_flag("--disk", plan.disk, "Give the sidecars a disk tier on two drives, and damage its files at random");
  app.add_flag("--object-store", plan.object_store, "Have them share an object store, and damage its files at random");
  app.add_flag("--unprotected", plan.unprotected, "Switch lease protection off, to show that the soak can fail");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const kvside::rig::Scratch scratch;
  kvside::rig::Words& flags = kvside::rig::Sidecar::transport_flags;
  // Under tools/test-rdma, the rig chooses.
  if (kvside::rig::rdma_device() == nullptr) flags = {"--transport", transport};
  if (transport == "curve") flags.insert(flags.end(), {"--cluster-key", kvside::rig::keygen(scratch / "key")});
  return kvside::soak::run(plan) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "soak: " << error.what() << '\n';
  return 1;
}
