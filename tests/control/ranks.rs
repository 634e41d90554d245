//! Distributed groups. The Python package's tests run DDP in them.

use serde_json::json;

use crate::harness::{App, GATED, Site, on_all_clusters, until};

on_all_clusters!(ranks_know_where_to_meet_and_restart_together);

/// Waits until each rank has been launched for the `launch`th time. Returns their variables.
fn met(app: &App, ranks: usize, launch: usize) -> Vec<Vec<String>> {
    let own = |rank| app.log(&format!("g/{rank}"));
    until("all ranks", || (0..ranks).all(|rank| own(rank).len() == launch));
    (0..ranks).map(|rank| own(rank)[launch - 1].split(' ').map(Into::into).collect()).collect()
}

fn ranks_know_where_to_meet_and_restart_together(site: &Site) {
    let says =
        "echo $RANK $WORLD_SIZE $MASTER_PORT $MASTER_ADDR ${SATEEN_ADDRESS:-127.0.0.1}; gate=";
    let command = GATED.replace("gate=", says);
    let app = site.app(&format!(
        "groups.g = {{ {command}, instances = 2, distributed = true, max_restarts = 1 }}"
    ));
    let first = met(&app, 2, 1);
    assert_eq!([&first[0][..2], &first[1][..2]], [["0", "2"], ["1", "2"]]);
    assert_eq!([&first[1][2], &first[1][3]], [&first[0][2], &first[0][4]]);

    app.end("g/1", 3);
    let second = met(&app, 2, 2);
    assert_eq!(app.instance("g/0")["exit"], "was killed, to restart with the other ranks");
    assert_eq!(second[0][2], second[1][2]);

    site.sateen("scale job g=3").succeeds();
    assert!(met(&app, 2, 3).iter().all(|rank| rank[1] == "3"));
    site.sateen("scale job g=2").succeeds();
    assert!(met(&app, 2, 4).iter().all(|rank| rank[1] == "2"));

    // Those restarts have not wiped out the first failure.
    app.end("g/0", 0);
    app.when_in("g/0", "completed");
    app.end("g/1", 4);
    app.wait().exits(1, "g/1 failed 2 times; last, it exited with status 4");
    assert_eq!(app.column("g", "restarts"), json!([3, 3]));
}
