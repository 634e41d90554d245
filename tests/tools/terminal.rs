//! What the commands write to a terminal, and to a pipe.

use std::process::Command;

use crate::harness::{IDLE, Outcome, SATEEN, SGD, Site, assert_contains, until};

/// It would clear a terminal, end a label, and run in a page.
pub(crate) const HOSTILE: &str = "\x1b[2J\"}<img src=x onerror=document.title=1>";
pub(crate) const SPELLED_OUT: &str = "\\u{1b}[2J\"}<img src=x onerror=document.title=1>";

/// A group that writes it as its last words.
pub(crate) fn shouting(site: &Site) -> &'static str {
    site.write("words", HOSTILE);
    "groups.loud = { command = ['sh', '-c', 'cat words >&2; exit 3'], max_restarts = 0, may_fail = true }"
}

/// `script` runs it on a terminal, and passes on what appears there.
fn on_terminal(site: &Site, variables: &str, line: &str) -> String {
    let (mut script, plain) = (Command::new("script"), site.command(""));
    script.args(["-qc", &format!("TERM=xterm {variables} {SATEEN} {line}"), "/dev/null"]);
    script.current_dir(site.path("")).envs(plain.get_envs().map(|(key, it)| (key, it.unwrap())));
    String::from_utf8(script.env_remove("NO_COLOR").output().unwrap().stdout).unwrap()
}

#[test]
fn foreign_text_stays_text_in_every_command_and_in_the_metrics() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, shouting(&site)]);
    let (trainer, forged) = (job.trainer(0), "x\nauc");
    trainer.report(&[(HOSTILE, 1.0), (forged, 2.0), ("x\\nauc", 3.0)]).unwrap();
    job.when_in("loud/0", "failed");
    until("its event", || !job.events("container-stopped").is_empty());
    for command in ["status job", "logs job", "events job"] {
        let shown = site.sateen(command).succeeds();
        assert_contains(&shown, SPELLED_OUT);
        assert!(!shown.contains('\x1b') && !shown.contains("\nauc"), "{shown}");
    }
    assert_eq!(job.log("loud"), [HOSTILE]);
    assert_eq!(job.status()["metrics"][HOSTILE], 1.0);

    let metrics = site.ui("job").metrics();
    let reported = metrics
        .lines()
        .filter_map(|it| it.strip_prefix("sateen_reported_value{sateen_job=\"job\","));
    let expected = [
        r#"name="\\u{1b}[2J\"}<img src=x onerror=document.title=1>"} 1"#,
        r#"name="x\\nauc"} 2"#,
        r#"name="x\\\\nauc"} 3"#,
    ];
    assert_eq!(Vec::from_iter(reported), expected);

    let beyond_ascii = "\u{9b}2J\u{202e}";
    trainer.report(&[(beyond_ascii, 4.0)]).unwrap();
    assert_contains(site.sateen("status job --json").succeeds(), r"\u009b2J\u202e");
    assert_eq!(job.status()["metrics"][beyond_ascii], 4.0);

    site.write("bad.toml", format!("name = {}\n[groups.idle]\n{IDLE}", serde_json::json!(HOSTILE)));
    let by_argument = Outcome::of(site.command("status").arg(HOSTILE).spawn().unwrap());
    site.sateen("run bad.toml").exits(2, "bad.toml:1: `name` needs a name");
    assert!(!by_argument.exits(2, SPELLED_OUT).contains('\x1b'));
}

#[test]
fn only_a_terminal_gets_colour_and_a_bar() {
    let site = Site::new();
    assert_contains(on_terminal(&site, "", "status none"), "\x1b[31merror:");
    assert!(on_terminal(&site, "NO_COLOR=1", "status none").starts_with("error:"));
    assert!(site.sateen("status none").err.starts_with("error:"));

    // No node has room for a second server, so each of these shows its progress until its time is over.
    let nodes = "cluster.nodes = [{ name = 'a', cpus = 1 }]\nservers.cpus = 1";
    let _job = site.start(1, 1, &[SGD, nodes]);
    let scale = "scale job servers=2 --timeout 1s";
    until("a bar", || on_terminal(&site, "", scale).contains("[                    ] scaling out"));
    until("a line", || {
        let piped = site.sateen(scale).err;
        assert!(!piped.contains(['\x1b', '\r']), "{piped}");
        piped.starts_with("scaling out")
    });
}

#[test]
fn logs_as_json_have_the_levels_of_sateens_own_lines() {
    let site = Site::new();
    let app = site.app("groups.own.command = ['echo', 'WARN mine']");
    app.wait().succeeds();
    let lines = site.json_lines("logs job");
    let level = |text: &str| {
        &lines.iter().find(|it| it["text"].to_string().contains(text)).unwrap()["level"]
    };
    assert!(level("the job has started") == "info" && level("mine").is_null());
}

#[test]
fn bash_completes_commands_and_flags_but_no_hidden_role() {
    let site = Site::new();
    let script = site.sateen("completions bash").succeeds();
    let complete = |words: &str| {
        let ask = format!(
            "{script}\nCOMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _sateen sateen ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        site.write("ask", ask);
        String::from_utf8(Command::new("bash").arg(site.path("ask")).output().unwrap().stdout)
            .unwrap()
    };
    assert_eq!(complete("sateen s"), "status stop scale send swap secret\n");
    assert_eq!(complete("sateen ui --p"), "--port\n");
    assert_contains(
        site.sateen("checkpoint save --help").succeeds(),
        "Examples:\n  sateen checkpoint save",
    );
}
