//! The head and the pages, on seeded input.

use sateen_cases::{Case, check};

use super::*;

fn records(case: &mut Case) -> Records {
    let mut records = Records::default();
    for name in case.list(..6, |it| it.text_of("a/1\"é", 1..3)) {
        let value = (case.u8(..2), case.maybe(Case::text));
        records.put(name, &value).unwrap();
    }
    records
}

fn assert_explained<T>(outcome: Result<T>) {
    let explained =
        |why: StoreError| why.to_string().starts_with("the master's state in the store");
    assert!(outcome.err().is_none_or(explained));
}

#[test]
fn changes_lead_to_the_last_records_and_a_cut_one_is_refused() {
    check(500, |case| {
        let (mut written, mut read) = (Records::default(), Records::default());
        for next in case.list(1..5, records) {
            let json = serde_json::to_vec(&next.since(&written)).unwrap();
            assert!(read.change(&json[..case.usize(..json.len())]).is_err());
            read.change(&json).unwrap();
            assert_eq!(format!("{read:?}"), format!("{next:?}"));
            written = next;

            let mut other = Records::default();
            assert_explained(other.change(&case.damage(&json)).map_err(damaged));
            if let Err(error) = other.all::<u64, (u8, Option<String>)>("a") {
                assert!(error.to_string().starts_with("record `a"));
            }
        }
    });
}

#[test]
fn a_head_is_followed_by_one_of_a_later_epoch_or_refused() {
    check(2000, |case| {
        let (epoch, changes) = (case.u64(..1000), case.list(..3, |it| it.list(1..3, Case::name)));
        let json = serde_json::to_vec(&Head {
            format: FORMAT,
            epoch: Epoch(epoch),
            changes: changes.clone(),
        })
        .unwrap();
        let next = Head::after(Some(&json)).unwrap();
        assert_eq!((next.epoch, next.changes), (Epoch(epoch + 1), changes));
        let other = Head::after(Some(&case.damage(&json)));
        assert_explained(other.inspect(|head| assert!(head.epoch > Epoch(0))));
    });
}
