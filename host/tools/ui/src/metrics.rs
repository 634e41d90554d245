//! A status in Prometheus's text format.
//!
//! A name that a user chose is always a label's value, never part of a metric's name. The job's
//! label is `sateen_job`, because Prometheus sets `job` and `instance` itself.

use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{TEXT_FORMAT, TextEncoder};
use sateen_model::{Error, printable};
use sateen_spec::MASTER;
use sateen_status::{BottleneckKind, InstanceState, JobState, Status, TrainerTime};

pub(crate) const CONTENT_TYPE: &str = TEXT_FORMAT;

/// Each metric's name and help. It is exported as `sateen_NAME`, and `_total` marks a counter.
const HELP: &[(&str, &str)] = &[
    ("job_state", "1 for the state that the job is in."),
    ("step", "The step of training. It falls when the job goes back to a checkpoint."),
    ("reported_value", "The last value that a container has reported under a name."),
    ("master_takeovers_total", "Times that a new master has taken over."),
    ("group_expected_instances", "Instances that a group should have."),
    ("group_instances", "Instances of a group, by state."),
    ("container_restarts_total", "Times that an instance was started again."),
    ("container_cpu_seconds_total", "Processor time of an instance's present launch."),
    ("container_memory_bytes", "Memory that an instance uses."),
    ("container_memory_limit_bytes", "Memory that an instance may use."),
    ("server_shards", "Shards that a server owns, or backs up."),
    ("server_parameter_bytes", "Memory of a server that counts against its limit."),
    ("server_parameter_limit_bytes", "The most that a server's parameters may take."),
    ("server_load_ratio", "The share of recent time in which a server could take no more work."),
    ("server_full_in_seconds", "When a server that grows steadily will reach its limit."),
    ("trainer_time_ratio", "The share of its recent time that a trainer spent on something."),
    ("table_info", "The optimizer of a table."),
    ("table_rows", "Rows that a table has."),
    ("table_bytes", "Memory of one copy of a table."),
    ("table_growth_bytes_per_second", "The recent growth of a table."),
    ("table_admitted_rows_total", "Rows that gradients have added to a table."),
    ("table_evicted_rows_total", "Rows that a table has evicted."),
    ("table_lookups_total", "Ids that were pulled from a table."),
    ("table_misses_total", "Pulled ids that had no row."),
    ("follower_age_seconds", "Time since a follower last knew that it had the latest step."),
    ("bottleneck", "1 for what holds the job back."),
    ("shards_short_of_copies", "Shards that have fewer copies than the job asks for."),
    ("shards_to_copy", "Copies that the moves under way have still to make."),
    ("plugin_info", "The plugin that a use runs."),
    ("plugin_calls_total", "Calls of a use's plugins."),
    ("plugin_call_seconds_total", "Time in a use's plugins."),
    ("plugin_faults_total", "Faults of a use's plugins that the job has survived."),
];

type Labels<'a> = &'a [(&'a str, &'a str)];

struct Families<'a> {
    job: &'a str,
    all: Vec<MetricFamily>,
}

impl<'a> Families<'a> {
    fn new(job: &'a str) -> Self {
        let family = |(name, help): &(&str, &str)| {
            let mut family = MetricFamily::default();
            family.set_name(format!("sateen_{name}"));
            family.set_help((*help).into());
            family.set_field_type(if name.ends_with("_total") {
                MetricType::COUNTER
            } else {
                MetricType::GAUGE
            });
            family
        };
        Self { job, all: HELP.iter().map(family).collect() }
    }

    /// Adds a sample to the metric `name`, unless the value is unknown.
    fn add(&mut self, name: &str, labels: Labels<'_>, value: impl Into<Option<f64>>) {
        let Some(value) = value.into() else { return };
        let pair = |(key, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*key).into());
            // Backslashes are doubled before escaping, so that two names never become the same.
            pair.set_value(printable(&value.replace('\\', r"\\")).into());
            pair
        };
        let (mut metric, mut gauge, mut counter) = <(Metric, Gauge, Counter)>::default();
        metric.set_label([("sateen_job", self.job)].iter().chain(labels).map(pair).collect());
        gauge.set_value(value);
        counter.set_value(value);
        metric.set_gauge(gauge);
        metric.set_counter(counter);
        let place =
            HELP.iter().position(|(own, _)| *own == name).expect("each metric has its help");
        self.all[place].mut_metric().push(metric);
    }

    fn add_job(&mut self, status: &Status) {
        use JobState::{Completed, Failed, Running, Starting, Stopped};
        for state in [Starting, Running, Completed, Failed, Stopped] {
            self.add(
                "job_state",
                &[("state", &state.to_string())],
                f64::from(state == status.state),
            );
        }
        self.add("step", &[], status.step as f64);
        for (name, value) in &status.metrics {
            self.add("reported_value", &[("name", name)], value.unwrap_or(f64::NAN));
        }
        let (master, own) = (&status.master, &[("group", MASTER), ("id", "0")]);
        self.add("master_takeovers_total", &[], master.epoch.saturating_sub(1) as f64);
        self.add("container_cpu_seconds_total", own, master.cpu_seconds);
        self.add("container_memory_bytes", own, master.memory_bytes.map(|it| it as f64));
        if let Some(shards) = status.shards.as_ref().filter(|_| !status.state.is_final()) {
            self.add("shards_short_of_copies", &[], shards.short_of_copies as f64);
            self.add("shards_to_copy", &[], shards.to_copy as f64);
        }
    }

    fn add_groups(&mut self, status: &Status) {
        use InstanceState::{Completed, Failed, Pending, Running, Stopped};
        for (name, group) in &status.groups {
            self.add("group_expected_instances", &[("group", name)], f64::from(group.expected));
            for state in [Pending, Running, Completed, Failed, Stopped] {
                let count = group.instances.iter().filter(|it| it.state == state).count();
                self.add(
                    "group_instances",
                    &[("group", name), ("state", &state.to_string())],
                    count as f64,
                );
            }
            for it in &group.instances {
                let id = ("id", &*it.id.to_string());
                let own = &[("group", &**name), id];
                self.add("container_restarts_total", own, f64::from(it.restarts));
                self.add("container_cpu_seconds_total", own, it.cpu_seconds);
                self.add("container_memory_bytes", own, it.memory_bytes.map(|it| it as f64));
                self.add(
                    "container_memory_limit_bytes",
                    own,
                    it.memory_limit_bytes.map(|it| it as f64),
                );
                if let Some(TrainerTime { compute, pulls, pushes, others, .. }) = it.time {
                    let shares = [
                        ("compute", compute),
                        ("pulls", pulls),
                        ("pushes", pushes),
                        ("others", others),
                    ];
                    for (part, share) in shares {
                        self.add("trainer_time_ratio", &[own[0], id, ("part", part)], share);
                    }
                }
                let Some(held) = &it.shards else { continue };
                self.add("server_shards", &[id, ("role", "owner")], f64::from(held.owned));
                self.add(
                    "server_shards",
                    &[id, ("role", "backup")],
                    f64::from(held.copies - held.owned),
                );
                self.add("server_parameter_bytes", &[id], held.used_bytes as f64);
                self.add("server_parameter_limit_bytes", &[id], held.limit_bytes as f64);
                self.add("server_load_ratio", &[id], held.load);
                self.add(
                    "server_full_in_seconds",
                    &[id],
                    held.full_in_seconds.unwrap_or(f64::INFINITY),
                );
            }
        }
    }

    fn add_figures(&mut self, status: &Status) {
        use BottleneckKind::{Compute, Memory, Servers, Straggler};
        for (name, it) in &status.parameters {
            let own = &[("table", &**name)];
            self.add("table_info", &[own[0], ("optimizer", &it.optimizer)], 1.0);
            self.add("table_growth_bytes_per_second", own, it.bytes_per_second);
            for (metric, count) in [
                ("table_rows", it.rows),
                ("table_bytes", it.bytes),
                ("table_admitted_rows_total", it.counts.admitted),
                ("table_evicted_rows_total", it.counts.evicted),
                ("table_lookups_total", it.counts.lookups),
                ("table_misses_total", it.counts.misses),
            ] {
                self.add(metric, own, count as f64);
            }
        }
        for (name, it) in &status.followers {
            self.add("follower_age_seconds", &[("name", name)], it.age_seconds);
        }
        for kind in [Compute, Straggler, Servers, Memory] {
            let is_it = status.bottleneck.as_ref().map(|it| f64::from(it.kind == kind));
            self.add("bottleneck", &[("kind", &kind.to_string())], is_it);
        }
    }

    fn add_plugins(&mut self, status: &Status) {
        for (role, name, active) in status.plugins.iter() {
            let own = [("role", role.name()), ("name", name)];
            let about = [("plugin", &*active.plugin), ("digest", &active.digest)];
            self.add("plugin_info", &[own, about].concat(), 1.0);
            let usage = status.plugin_usage.get(&role.key(name)).copied().unwrap_or_default();
            self.add("plugin_calls_total", &own, usage.calls as f64);
            self.add("plugin_call_seconds_total", &own, usage.seconds);
            self.add("plugin_faults_total", &own, usage.faults as f64);
        }
    }
}

pub(crate) fn render(status: &Status) -> Result<String, Error> {
    let mut families = Families::new(&status.name);
    families.add_job(status);
    families.add_groups(status);
    families.add_figures(status);
    families.add_plugins(status);
    families.all.retain(|family| !family.get_metric().is_empty());
    TextEncoder::new().encode_to_string(&families.all).map_err(Error::failed)
}
