use sateen_model::Setting;

use super::*;
use sateen_cases::{Case, check};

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
        ("instances\u{a0}= 2", "the line has a no-break space"),
        ("ready = “started”", "the line has curly quotes"),
        ("```", "remove the code fence"),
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

#[test]
fn a_file_past_a_limit_is_refused_with_its_line() {
    let keys = |count: usize| String::from_iter((0..count).map(|key| format!("K{key} = ''\n")));
    assert_eq!(parse(&format!("[env]\n{}", keys(4096)), &[]).unwrap().env.len(), 4096);
    let dotted = format!("{{ {}a = ", "a.".repeat(70));
    let cases = [
        (format!("[env]\n{}", keys(4097)), "job.toml:4: a table can have at most 4096 keys"),
        (format!("{} = 1", "k".repeat(1025)), "job.toml:4: a key can have at most 1024 bytes"),
        (format!("x = {}{}", "[".repeat(40), "]".repeat(40)), ":4: tables and lists can be"),
        (format!("x = {}1{}", dotted.repeat(70), "}".repeat(70)), ":4: tables and lists can be"),
        (format!("x = {}", "[".repeat(100_000)), "job.toml:4: not valid TOML"),
        (format!("{}a = 1", "a.".repeat(100_000)), "not valid TOML"),
    ];
    for (more, expected) in cases {
        let message = parse(&more, &[]).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

const KEYS: [&str; 16] = [
    "training.mode",
    "training.seed",
    "training.timeout",
    "servers.instances",
    "servers.replicas",
    "servers.memory",
    "servers.reserved_memory",
    "checkpoint.every",
    "checkpoint.keep",
    "logs.file_size",
    "env.A",
    "cluster.nodes",
    "coordination.zookeeper",
    "groups.w.instances",
    "optimizers.default.params.lr",
    "secrets.a",
];
const VALUES: [&str; 20] = [
    "0",
    "1",
    "3",
    "-1",
    "4294967296",
    "99999999999999999999",
    "0.5",
    "nan",
    "true",
    "2026-01-01",
    "''",
    "'async'",
    "'90s'",
    "'1GiB'",
    "'zk:2181/é'",
    "[]",
    "['a', 'b']",
    "[{ name = 'a', cpus = 1e300 }]",
    "{ env = 'A' }",
    "{}",
];

#[test]
fn an_override_gives_the_job_that_the_same_line_in_the_file_gives() {
    let valid = std::cell::Cell::new(0);
    check(2000, |case| {
        let (key, value) = (case.pick(&KEYS), case.pick(&VALUES));
        let text = format!("name = 'j'\ngroups.w.command = ['true']\n{key} = {value}");
        if let Ok(file) = JobFile::parse("job.toml", &text, Path::new("/jobs"), &[]) {
            assert_eq!(parse("", &[&format!("{key}={value}")]), Ok(file.job));
            valid.set(valid.get() + 1);
        }
    });
    assert!(valid.get() > 100);
}

#[test]
fn a_mangled_file_or_override_gives_a_job_or_problems_with_their_places() {
    let mangle = |case: &mut Case, text: String| {
        let mut letters: Vec<char> = text.chars().collect();
        for _ in 0..case.u8(..3) {
            let at = case.usize(..letters.len());
            let stray = case.pick(&['"', '\'', '[', '{', '.', '=', '\\', '\n', '\0', '“', '9']);
            letters.splice(at..at + case.usize(..2), case.bool().then_some(stray));
        }
        String::from_iter(letters)
    };
    check(3000, |case| {
        let mut line = || format!("{} = {}", case.pick(&KEYS), case.pick(&VALUES));
        let (text, assignment) = (format!("{}\n{}\n{SMALLEST}", line(), line()), line());
        let (text, overrides) = (mangle(case, text), [mangle(case, assignment)]);
        let Err(Problems(problems)) = JobFile::parse("f", &text, Path::new("/"), &overrides) else {
            return;
        };
        assert!(!problems.is_empty());
        for Problem { place, message } in problems {
            let line = place.strip_prefix("f:").and_then(|line| line.parse::<usize>().ok());
            let is_line = line.is_some_and(|line| line <= text.split('\n').count());
            assert!(is_line || place == format!("--set {}", overrides[0]), "{place}: {message}");
        }
    });
}

#[test]
fn sizes_and_times_are_exact_within_their_ranges_and_refused_beyond() {
    let sizes = [("B", 1), ("kB", 1000), ("MB", 1_000_000), ("MiB", 1 << 20), ("TiB", 1 << 40)];
    let times = [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
    check(2000, |case| {
        let (count, space) = (case.u64(..) >> case.u32(..64), case.pick(&["", " "]));
        let (unit, bytes): (_, u64) = case.pick(&sizes);
        let size = count.checked_mul(bytes).filter(|size| (1 << 20..=1 << 50).contains(size));
        let job = parse("", &[&format!("logs.file_size={count}{space}{unit}")]);
        assert_eq!(job.ok().map(|job| job.logs.file_bytes), size);

        let (unit, millis): (_, u64) = case.pick(&times);
        let time = count.checked_mul(millis).map(Duration::from_millis);
        let time = time.filter(|time| !time.is_zero() && *time <= sateen_spec::LONGEST_TIME);
        let job = parse("", &[&format!("training.timeout={count}{space}{unit}")]);
        assert_eq!(job.ok().map(|job| job.timeout), time);
    });
}

#[test]
fn any_text_for_a_size_or_a_time_is_in_range_or_refused_by_name() {
    let parts = ["1", "0", "18446744073709551615", ".", ",", "-", "e", " ", "s", "ns", "GiB", "µ"];
    check(3000, |case| {
        let text = String::from_iter((0..case.u8(..6)).map(|_| case.pick(&parts)));
        let key = case.pick(&["logs.file_size", "training.timeout"]);
        match parse("", &[&format!("{key}={text}")]) {
            Ok(job) => {
                assert!((1 << 20..=1 << 50).contains(&job.logs.file_bytes));
                assert!(
                    (Duration::from_millis(1)..=sateen_spec::LONGEST_TIME).contains(&job.timeout)
                );
            }
            Err(message) => assert!(message.contains(&format!("`{key}` must be")), "{message}"),
        }
    });
}
