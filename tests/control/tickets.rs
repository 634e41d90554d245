//! What a ticket gives, and for how long.

use std::fs;
use std::os::unix::fs::MetadataExt;

use sateen_client::{Address, Job};
use sateen_credentials::{Ticket, Token};
use sateen_model::{Command, Epoch, Request};
use sateen_wire::{Link, Maps, MasterStub, Order, ServerStub, Way, block_on};

use super::attached::{count, counted, start, until_refused};
use crate::harness::process::{self, Signal};
use crate::harness::{IDLE, Site, assert_contains, attach, on_all_clusters, until};

/// With this, a local job uses TLS.
const LISTEN: &str = "cluster.listen = '127.0.0.1'";

on_all_clusters!(a_ticket_trains_until_it_is_revoked);

fn issue(site: &Site, name: &str) -> Address {
    site.sateen(&format!("ticket job {name}")).succeeds();
    Address::Ticket(site.path(name))
}

fn a_ticket_trains_until_it_is_revoked(site: &Site) {
    let app = start(site, 1, LISTEN);
    let (first, second) = (issue(site, "first"), issue(site, "second"));
    assert_eq!(site.path("first").metadata().unwrap().mode() & 0o777, 0o600);
    assert!(Ticket::read(&site.path("first")).unwrap().credentials.certificates.is_some());
    let (trainer, reader) = (attach(&first, "workers/0").unwrap(), Job::read(&second).unwrap());
    count(&trainer, 1.0).unwrap();
    site.sateen("scale job servers=2").succeeds();
    count(&trainer, 1.0).unwrap();

    assert_contains(site.sateen("ticket job first --revoke").succeeds(), "1 stay valid");
    assert!(count(&trainer, 1000.0).is_err());
    until_refused(&trainer, "it was revoked");
    assert_contains(Job::read(&first).err().unwrap(), "does not accept this ticket");
    assert_eq!(counted(&reader), 2.0);
    assert_contains(&app.pending_for("workers/0", "attach")["exit"], "lost its lease");
    site.sateen("ticket job --revoke-all").succeeds();
    until_refused(&reader, "it was revoked");
}

#[test]
fn a_ticket_outlasts_a_master_even_if_the_next_has_another_port() {
    let site = Site::new();
    let app = start(&site, 1, LISTEN);
    let ticket = issue(&site, "ticket");
    let (trainer, first) = (attach(&ticket, "workers/0").unwrap(), app.dir().master_address());
    app.replace_master();
    trainer.save(None).unwrap();
    assert_eq!(app.dir().master_address(), first);

    app.without_master(|| fs::remove_file(app.dir().port_file()).unwrap());
    until("another port", || app.dir().master_address() != first);
    count(&trainer, 1.0).and(trainer.save(None)).unwrap();
    assert_eq!(counted(&Job::read(&ticket).unwrap()), 1.0);

    // The ticket's own server is gone then, and the running holder knows the new one.
    let reader = Job::read(&ticket).unwrap();
    process::signal(app.pid("servers/0"), Signal::KILL);
    until_refused(&trainer, "restart this process");
    assert_eq!(counted(&reader), 1.0);
}

#[test]
fn a_ticket_gives_no_right_beyond_training() {
    let site = Site::new();
    let _app = start(&site, 1, &format!("{LISTEN}\ngroups.launched = {{ {IDLE} }}"));
    let trainer = attach(&issue(&site, "ticket"), "workers/0").unwrap();
    assert_contains(trainer.stop_job().unwrap_err(), "no right to stop the job");
    assert_contains(trainer.save(Some(&site.path("x"))).unwrap_err(), "no right to name a folder");

    let ticket = Ticket::read(&site.path("ticket")).unwrap();
    let (server, credentials) = (ticket.servers[0].clone(), ticket.credentials.clone());
    let way = Way::by_ticket(ticket, Maps::new(sateen_model::Refusal::StaleMap));
    let refusals = block_on(async {
        let master = MasterStub::connect_by(&way).await.unwrap();
        let server = ServerStub::connect(&server, &credentials).await.unwrap();
        [
            master.command(1, &Command::Stop { force: true }).await.err(),
            master.join(Some(("launched", 0))).await.err(),
            server.order::<()>(Epoch(99), &Order::Limit(0)).await.err(),
            server.ask(&Request::Review).await.err(),
        ]
    });
    for refusal in refusals.unwrap().map(|it| it.unwrap().to_string()) {
        assert!(refusal.contains("no right") || refusal.contains("master's token"), "{refusal}");
    }
    count(&trainer, 1.0).unwrap();
}

#[test]
fn a_wrong_ticket_or_file_gets_nothing_and_says_why() {
    let site = Site::new();
    let _app = start(&site, 1, "");
    site.sateen("ticket job job.toml").exits(2, "The file is left as it is");
    site.sateen("ticket job ticket").exits(0, "works only on this machine");
    let mut forged = Ticket::read(&site.path("ticket")).unwrap();
    forged.credentials.token = Token::generate().unwrap();
    forged.write(&site.path("forged")).unwrap();
    let refusal = |name: &str| Job::read(&Address::Ticket(site.path(name))).err().unwrap();
    assert_contains(refusal("forged"), "does not accept this ticket");
    assert_contains(refusal("job.toml"), "this is not a whole ticket");
    assert_contains(refusal("absent"), "No such file");
    site.sateen("stop job").succeeds();
    assert_contains(refusal("ticket"), "has ended, or cannot be reached");
    site.sateen("run job.toml --set cluster.listen=0.0.0.0")
        .exits(2, "where others reach this machine");
}
