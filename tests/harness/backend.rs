//! The two coordination stores. `.ci/zookeeper` provides the second.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Backend {
    Embedded,
    ZooKeeper,
}

impl Backend {
    pub(crate) fn ensemble() -> String {
        std::env::var("ZOOKEEPER").expect("run this test under .ci/zookeeper")
    }

    /// A line for a job file.
    pub(crate) fn setting(self) -> String {
        match self {
            Self::Embedded => "\n".into(),
            Self::ZooKeeper => {
                format!("coordination.zookeeper = '{}/tests/jobs'\n", Self::ensemble())
            }
        }
    }
}

/// Makes two tests of each function that takes a [`Backend`].
macro_rules! on_both_backends {
    ($($scenario:ident),* $(,)?) => {
        mod embedded {
            $(#[test]
            fn $scenario() {
                super::$scenario(crate::harness::Backend::Embedded);
            })*
        }

        mod zookeeper {
            $(#[test]
            #[ignore = "needs ZooKeeper"]
            fn $scenario() {
                super::$scenario(crate::harness::Backend::ZooKeeper);
            })*
        }
    };
}
pub(crate) use on_both_backends;
