//! Runs each test on every NATS server at hand. One that lacks a program counts as ignored, which
//! the standard harness cannot decide while it runs.

use libtest_mimic::Trial;

use super::*;

#[derive(Clone, Copy)]
pub enum Body {
    Alone(fn()),
    WithNats(fn(&Nats)),
}

pub struct Test {
    pub path: &'static str,
    pub body: Body,
    /// The other programs that it runs, or "network namespaces".
    pub needs: &'static [&'static str],
}

/// Lists a module's tests as `ALL`. A function that is left out is reported as unused.
macro_rules! tests {
    ($kind:ident: $($name:ident $(needs $program:literal)?),+ $(,)?) => {
        pub const ALL: &[Test] = &[$(Test {
            path: concat!(module_path!(), "::", stringify!($name)),
            body: Body::$kind($name),
            needs: &[$($program)?],
        }),+];
    };
}
pub(crate) use tests;

impl Test {
    pub fn trials(&self, servers: &[Nats]) -> Vec<Trial> {
        let name = self.path.trim_start_matches("bridge::");
        let is_missing = |need: &&&str| match **need {
            "network namespaces" => Network::try_new().is_none(),
            program => command(program).arg("--help").output().is_err(),
        };
        if let Some(program) = self.needs.iter().find(is_missing) {
            return vec![skipped(name, program)];
        }
        match self.body {
            Body::Alone(body) => vec![trial(name, body)],
            Body::WithNats(body) => {
                let on =
                    |nats: Nats| trial(&format!("{name}::{}", nats.version), move || body(&nats));
                let mut trials: Vec<_> = servers.iter().cloned().map(on).collect();
                if !servers.iter().any(Nats::is_oldest) {
                    trials.push(skipped(&format!("{name}::v2.9"), "nats-server 2.9"));
                }
                if servers.iter().all(Nats::is_oldest) {
                    trials.push(skipped(&format!("{name}::newer"), "a nats-server after 2.9"));
                }
                trials
            }
        }
    }
}

fn trial(name: &str, body: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        body();
        Ok(())
    })
}

/// It fails where skips are forbidden.
fn skipped(name: &str, need: &str) -> Trial {
    let failure = format!("this test needs {need}");
    Trial::test(name, || Err(failure.into()))
        .with_kind(format!("needs {need}"))
        .with_ignored_flag(env::var_os("BROKERD_TEST_FORBID_SKIPS").is_none())
}
