use sateen_model::Setting;

use super::*;

const SMALLEST: &str = "name = \"j\"\n[groups.w]\ncommand = [\"true\"]\n";

fn parse(more: &str, overrides: &[&str]) -> Result<Job, String> {
    let overrides: Vec<String> = overrides.iter().map(|text| text.to_string()).collect();
    JobFile::parse("job.toml", &format!("{SMALLEST}{more}"), Path::new("/jobs"), &overrides)
        .map(|file| file.job)
        .map_err(|problems| problems.to_string())
}

#[test]
fn a_name_and_a_command_make_a_job_without_servers() {
    let job = parse("", &[]).unwrap();
    assert_eq!((job.servers, job.groups[0].instances, job.optimizers.len()), (None, 1, 0));
}

#[test]
fn trainers_get_a_server_and_an_optimizer() {
    let job = parse("trainer = true", &[]).unwrap();
    assert_eq!(job.servers.unwrap().instances, 1);
    assert_eq!(job.optimizers["default"].plugin, "adagrad");
}

#[test]
fn checkpoints_are_whole_unless_increments_are_asked_for() {
    let increments = |more| parse(more, &[]).unwrap().checkpoints.increments;
    assert_eq!(
        ["[servers]", "[servers]\n[checkpoint]\nincrements = 100"].map(increments),
        [0, 100]
    );
}

#[test]
fn overrides_replace_and_add_keys() {
    let overrides = [
        "name=2026",
        "servers.instances=3",
        "training.mode=async",
        "optimizers.default.plugin=adam",
        "optimizers.default.params.betas=[0.5, 1]",
        "checkpoint.dir=out",
    ];
    let job = parse("[servers]\ninstances = 1", &overrides).unwrap();
    assert_eq!((&*job.name, job.servers.unwrap().instances, job.mode), ("2026", 3, Mode::Async));
    assert_eq!(job.optimizers["default"].params["betas"], Setting::Numbers(vec![0.5, 1.0]));
    assert_eq!(job.checkpoints.dir.unwrap(), Path::new("/jobs/out"));
}

#[test]
fn each_fault_is_named_with_its_line() {
    let cases = [
        (
            "instanses = 2",
            "job.toml:4: unknown key `groups.w.instanses`; did you mean `instances`?",
        ),
        ("\n[sever]", "job.toml:5: unknown key `sever`; did you mean `servers`?"),
        ("instances = 0", ":4: `groups.w.instances` must be a whole number from 1 to 1024, not 0"),
        ("instances = 99999999999999999999", "not a number beyond 64 bits"),
        ("trainer = \"yes\"", ":4: `groups.w.trainer` must be true or false, not \"yes\""),
        ("env = { A = 1 }", ":4: `groups.w.env.A` must be a string, not 1"),
        ("[coordination]\nzookeeper = 'zk:port'", ":5: `coordination.zookeeper` must be addresses"),
        ("[coordination]\nzookeeper = 'a,,b'", ":5: `coordination.zookeeper` must be addresses"),
        ("[coordination]\nzookeeper = 'zk/a//b'", "has a wrong chroot"),
        ("[coordination]\nstandby_masters = 1", "needs `zookeeper`"),
        ("[coordination]\nheartbeat_timeout = '10ms'", r#"a time from "1s""#),
        ("memory = '7EiB'", ":4: `groups.w.memory` must be a size from"),
        ("cpus = 0", ":4: `groups.w.cpus` must be a number from 0.001"),
        ("reserved_memory = '1GiB'", ":4: `groups.w.reserved_memory` must be less than `memory`"),
        ("ready = 'signaled'", "did you mean `signalled`?"),
        ("placement = 'apart'", ":4: `groups.w.placement` names no entry of [placements]"),
        ("after.x = 'ready'", ":4: `groups.w.after.x` is no group"),
        ("after.w = 'ready'", ":4: `groups.w.after.w` makes `w` wait for itself"),
        (
            "service = true\n[groups.x]\ncommand = ['a']\nafter.w = 'completed'",
            ":7: `groups.x.after.w` waits for a service to complete",
        ),
        (
            "trainer = true\n[groups.x]\ncommand = ['a']\ntrainer = true\nafter.w = 'completed'",
            ":8: `groups.x.after.w` waits for trainers to complete",
        ),
        ("[secrets]\ndb = 'hunter2'", ":5: `secrets.db` must be { env"),
        (
            "[cluster]\nnodes = [{ name = 'a' },\n{ name = 'a' }]",
            ":6: `cluster.nodes.name` is that of",
        ),
        ("[cluster]\nnodes = [{ name = 'a', cpu = 1 }]", "did you mean `cpus`?"),
        ("[cluster]\nkind = 'kubernetes'", ":4: `cluster.image` is missing"),
        ("[cluster]\nimages.wrokers = 'x'", ":5: `cluster.images.wrokers` is no group"),
        (
            "[cluster]\npod.tolerations = []",
            ":5: `cluster.pod.tolerations` is not one of the tables",
        ),
        ("[cluster]\nupload = ['../data']", ":5: `cluster.upload` can only name what is within"),
        ("[cluster]\nnamespace = 'a/b'", ":5: `cluster.namespace` needs a name of small letters"),
        ("[groups.x]", ":4: `groups.x.command` is missing"),
        ("[groups.x]\ncommand = \"ls -l\"", ":5: `groups.x.command` must be a list of strings"),
        ("[groups.servers]\ncommand = [\"a\"]", ":4: `groups.servers` is a name that Sateen keeps"),
        ("[groups.\"a/b\"]\ncommand = [\"a\"]", ":4: `groups.a/b` needs a name"),
        (
            "[training]\nmode = \"asinc\"",
            ":5: `training.mode` cannot be \"asinc\"; did you mean `async`?",
        ),
        ("[training]\nmode = \"bounded\"", ":4: `training.staleness` is missing"),
        ("[training]\nstaleness = 2", ":5: `training.staleness` only has a meaning"),
        ("[training]\ntimeout = 5", ":5: `training.timeout` must be a time"),
        ("[servers]\nreplicas = 2", ":5: `servers.replicas` must be at most the number of servers"),
        (
            "[servers]\n[checkpoint]\nevery = '5m'\nevery_steps = 9",
            ":7: `checkpoint.every_steps` cannot stand beside",
        ),
        (
            "[servers]\n[checkpoint]\nincrements = 101",
            ":6: `checkpoint.increments` must be a whole number from 0 to 100",
        ),
        ("[servers]\ninstances = 3\nshards = 2", ":6: `servers.shards` must be at least"),
        ("[servers]\nmemory = \"lots\"", ":5: `servers.memory` must be a size"),
        (
            "[optimizers.a]\nplugin = \"x\"\nparams.lr = nan",
            ":6: `optimizers.a.params.lr` must be a finite",
        ),
        ("[checkpoint]", ":4: `checkpoint` has nothing to save"),
        ("\n\nx = = 1", "job.toml:6: not valid TOML"),
    ];
    for (more, expected) in cases {
        let message = parse(more, &[]).unwrap_err();
        assert!(message.contains(expected) && message.lines().count() == 1, "{more}: {message}");
    }
}

#[test]
fn a_wrong_override_is_quoted() {
    let message = parse("", &["servers.instance=2"]).unwrap_err();
    assert!(message.starts_with("--set servers.instance=2: unknown key"), "{message}");
    assert!(parse("", &["name"]).unwrap_err().contains("expected KEY=VALUE"));
    assert!(parse("", &["name.x=1"]).unwrap_err().contains("not a table"));
}

#[test]
fn all_faults_are_reported_at_once() {
    assert_eq!(parse("instances = 0\nsevice = true", &[]).unwrap_err().lines().count(), 2);
}
