src_inc = include_directories('.')

# What the client and the sidecar share. Whoever links it supplies fault(): see base/fault.h.
common_deps = [boost_dep, cppzmq_dep, fmt_dep, isal_dep, threads_dep, xxhash_dep]
common_lib = static_library('common',
  files(
    'base/checksum.cpp',
    'protocol/codec.cpp',
    'protocol/dialer.cpp',
    'protocol/key_file.cpp',
    'protocol/limits.cpp',
    'shm/files.cpp',
    'shm/index.cpp',
    'shm/owners.cpp',
  ),
  include_directories: public_inc, dependencies: common_deps, gnu_symbol_visibility: 'inlineshidden')
common_dep = declare_dependency(link_with: common_lib, include_directories: [public_inc, src_inc],
  dependencies: common_deps)
no_faults = files('base/no_faults.cpp')

manual_dep = declare_dependency(dependencies: cli11_dep,
  link_with: static_library('manual', 'base/manual.cpp', dependencies: [boost_dep, cli11_dep, fmt_dep]))

exports = files('client/exports.map')
only_exports = '-Wl,--version-script=' + meson.current_source_dir() / 'client/exports.map'
# The libraries have no `version`, since a wheel cannot hold the link that would lead from the soname to the file.
kvside_lib = shared_library('kvside', no_faults,
  files(
    'client/api.cpp',
    'client/api_cluster.cpp',
    'client/api_handoff.cpp',
    'client/api_transfers.cpp',
    'client/client.cpp',
    'client/leases.cpp',
    'client/mover.cpp',
    'client/presence.cpp',
    'client/session.cpp',
    'client/subscription.cpp',
    'client/tasks.cpp',
    'client/view.cpp',
    'client/watcher.cpp',
    'client/writer.cpp',
  ),
  dependencies: [common_dep, sodium_dep], gnu_symbol_visibility: 'inlineshidden',
  link_args: only_exports, link_depends: exports,
  soversion: 0, install: true)
kvside_dep = declare_dependency(link_with: kvside_lib, include_directories: public_inc)
import('pkgconfig').generate(name: 'kvside', description: 'The client of a kvside sidecar',
  libraries: ['-L${libdir}', '-Wl,-rpath,${libdir}', '-lkvside'])

subdir('device')

# The store has no sockets, so tests and benchmarks drive it directly.
store_lib = static_library('store',
  files(
    'shm/allocator.cpp',
    'shm/records.cpp',
    'sidecar/store/eviction.cpp',
    'sidecar/store/holds.cpp',
    'sidecar/store/namespaces.cpp',
    'sidecar/store/objects.cpp',
    'sidecar/store/objects_shrink.cpp',
    'sidecar/store/objects_terms.cpp',
    'sidecar/store/reuse_model.cpp',
    'sidecar/store/store.cpp',
    'sidecar/store/tenants.cpp',
  ),
  dependencies: common_dep)
store_dep = declare_dependency(link_with: store_lib, dependencies: common_dep)

sidecar_deps = [store_dep, boost_log_dep, hiredis_dep, json_dep, manual_dep, microhttpd_dep, numa_dep, prometheus_dep,
  sodium_dep, systemd_dep, toml_dep, ucx_dep]
sidecar_lib = static_library('sidecar',
  files(
    'protocol/cluster_key.cpp',
    'sidecar/clients/event_stream.cpp',
    'sidecar/clients/sessions.cpp',
    'sidecar/cluster/cluster.cpp',
    'sidecar/cluster/cluster_index.cpp',
    'sidecar/cluster/dns_discovery.cpp',
    'sidecar/cluster/drain.cpp',
    'sidecar/cluster/index_lookup.cpp',
    'sidecar/cluster/index_publisher.cpp',
    'sidecar/cluster/peer_server.cpp',
    'sidecar/cluster/survey.cpp',
    'sidecar/cluster/valkey.cpp',
    'sidecar/disk/backlog.cpp',
    'sidecar/disk/catalog.cpp',
    'sidecar/disk/format.cpp',
    'sidecar/disk/reader.cpp',
    'sidecar/disk/segment_files.cpp',
    'sidecar/disk/tier.cpp',
    'sidecar/disk/writer.cpp',
    'sidecar/fetch/fetch.cpp',
    'sidecar/handoff/forwarder.cpp',
    'sidecar/handoff/notes.cpp',
    'sidecar/handoff/outcome_log.cpp',
    'sidecar/handoff/peer_queue_verbs.cpp',
    'sidecar/handoff/queue_admin_verbs.cpp',
    'sidecar/handoff/queue_manager.cpp',
    'sidecar/handoff/queue_reports.cpp',
    'sidecar/handoff/queues.cpp',
    'sidecar/handoff/remote_forwarder.cpp',
    'sidecar/handoff/routing.cpp',
    'sidecar/handoff/ticket_verbs.cpp',
    'sidecar/integrity/flush_log.cpp',
    'sidecar/integrity/verifier.cpp',
    'sidecar/loop/config.cpp',
    'sidecar/loop/jobs.cpp',
    'sidecar/loop/log.cpp',
    'sidecar/loop/reactor.cpp',
    'sidecar/loop/request_server.cpp',
    'sidecar/loop/task.cpp',
    'sidecar/loop/workers.cpp',
    'sidecar/monitor/http.cpp',
    'sidecar/monitor/metrics.cpp',
    'sidecar/monitor/reports.cpp',
    'sidecar/peers/auth.cpp',
    'sidecar/peers/link.cpp',
    'sidecar/peers/links.cpp',
    'sidecar/peers/peer_limits.cpp',
    'sidecar/removal/flush_orders.cpp',
    'sidecar/removal/removals.cpp',
    'sidecar/startup/cache_dir.cpp',
    'sidecar/startup/file_watch.cpp',
    'sidecar/startup/permissions.cpp',
    'sidecar/transfers/copier.cpp',
    'sidecar/transfers/layer_transfer.cpp',
    'sidecar/transfers/peer_leases.cpp',
    'sidecar/transfers/push.cpp',
    'sidecar/transfers/push_handler.cpp',
    'sidecar/transfers/receive.cpp',
    'sidecar/transfers/selection.cpp',
    'sidecar/verbs/client_server.cpp',
    'sidecar/verbs/sharing_verbs.cpp',
    'sidecar/verbs/transfer_verbs.cpp',
    'ucx/address.cpp',
    'ucx/context.cpp',
    'ucx/devices.cpp',
    'ucx/engine.cpp',
    'ucx/gets.cpp',
    'ucx/landing.cpp',
    'ucx/reads.cpp',
    'ucx/routes.cpp',
    'ucx/serves.cpp',
    'ucx/tunnel.cpp',
    'ucx/worker.cpp',
  ),
  dependencies: sidecar_deps)
sidecar_dep = declare_dependency(link_with: sidecar_lib, dependencies: sidecar_deps)
kvsided_dep = declare_dependency(dependencies: sidecar_dep,
  link_with: static_library('main', 'sidecar/startup/descriptors.cpp', 'sidecar/startup/supervisor.cpp',
    'sidecar/main.cpp', dependencies: sidecar_deps))
