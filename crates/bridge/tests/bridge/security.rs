//! Logging in, TLS, and secrets that stay out of the log.

use std::path::Path;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use brokerd_client::{Encoding, Wrapped};
use nkeys::KeyPair;
use serde_json::{Value, json};

use crate::kit::*;

tests! { WithNats:
    a_password_logs_in,
    a_token_logs_in,
    an_nkey_logs_in,
    a_credentials_file_logs_in,
    tls_checks_both_ends_and_never_falls_back needs "openssl",
    a_pickle_from_an_open_server_is_imported_only_where_the_route_says_so,
    a_login_that_others_can_do_without_lets_no_pickle_in,
}

fn pickle(number: u32) -> Wrapped<Vec<u8>> {
    Envelope::new().encoding(Encoding::PICKLE).wrap(item(number, 64))
}

/// Checks that other messages pass a pickle, which stays in the stream.
fn check_pickle_is_left(server: &Server, nats: &str, import: &str) {
    let routes = format!("{EXPORT}[[import]]\nqueue = 'back'\nsubject = '{SUBJECT}'\n{import}");
    let machine = Machine::start(&[server], &format!("{nats}\n{routes}"));
    machine.jobs().put(pickle(0)).unwrap();
    fill(&machine.jobs(), 1..2, 64);
    assert_eq!(finish(&machine.client().queue("back").unwrap(), 1), [1]);
    mentions(&machine.bridge.log(), &["message 1 stays in the stream", "pickle"]);
}

/// Sends a pickle through the server and back, and gives the bridge's log.
fn round_trip(server: &Server, nats: &str) -> String {
    let routes = format!("{EXPORT}[[import]]\nqueue = 'back'\nsubject = '{SUBJECT}'");
    let machine = Machine::start(&[server], &format!("{nats}\n{routes}"));
    machine.jobs().put(pickle(0)).unwrap();
    assert_eq!(finish(&machine.client().queue("back").unwrap(), 1), [0]);
    machine.bridge.log()
}

/// Checks that the bridge is turned away and loses nothing, and gives its log.
fn refusal(server: &Server, nats: &str) -> String {
    let machine = Machine::start(&[server], &format!("{nats}\n{EXPORT}"));
    let source = machine.jobs();
    fill(&source, 0..1, 64);
    machine.bridge.await_log("cannot connect to NATS");
    assert_eq!(source.len().unwrap(), 1);
    machine.bridge.log()
}

/// Logs in with the right and with the wrong contents of the file that `key` names.
fn check_login(nats: &Nats, server_config: &str, key: &str, [right, wrong]: [&str; 2]) {
    let server = nats.start(server_config);
    let file = tempfile::NamedTempFile::new().unwrap();
    let login = format!("{key} = {:?}", file.path());
    fs::write(&file, format!("\u{feff}{}\r\n", right.replace('\n', "\r\n"))).unwrap();
    let admitted = round_trip(&server, &login);
    fs::write(&file, wrong).unwrap();
    let refused = refusal(&server, &login);
    mentions(&refused, &["authorization violation"]);
    for secret in right.lines().chain(wrong.lines()).filter(|line| !line.is_empty()) {
        assert!(!admitted.contains(secret) && !refused.contains(secret), "{admitted}{refused}");
    }
}

fn a_password_logs_in(nats: &Nats) {
    let server = "authorization { user: ada, password: \"open sesame\" }";
    check_login(nats, server, "user = 'ada'\npassword_file", ["open sesame", "open barley"]);
}

fn a_token_logs_in(nats: &Nats) {
    check_login(nats, "authorization { token: s3same }", "token_file", ["s3same", "barl3y"]);
}

fn an_nkey_logs_in(nats: &Nats) {
    let [user, stranger] = [(); 2].map(|()| KeyPair::new_user());
    let server = format!("authorization {{ users: [{{ nkey: {} }}] }}", user.public_key());
    check_login(nats, &server, "nkey_file", [&user.seed().unwrap(), &stranger.seed().unwrap()]);
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, nats: &Value) -> String {
    let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
    let claims =
        json!({ "iss": issuer.public_key(), "sub": subject.public_key(), "iat": 1, "nats": nats });
    let signed =
        format!("{}.{}", encode(json!({ "typ": "JWT", "alg": "ed25519-nkey" })), encode(claims));
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

fn a_credentials_file_logs_in(nats: &Nats) {
    let operator = KeyPair::new_operator();
    let [system, account, unknown] = [(); 3].map(|()| KeyPair::new_account());
    let limits = json!({
        "subs": -1, "data": -1, "payload": -1, "conn": -1,
        "mem_storage": -1, "disk_storage": -1, "streams": -1, "consumer": -1,
    });
    let preload = |account: &KeyPair, limits: Value| {
        let claims = json!({ "type": "account", "version": 2, "limits": limits });
        format!("{}: {:?}", account.public_key(), jwt(&operator, account, &claims))
    };
    let server = format!(
        "operator: {:?}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {}, {} }}",
        jwt(&operator, &operator, &json!({ "type": "operator", "version": 2 })),
        system.public_key(),
        preload(&system, json!({})),
        preload(&account, limits),
    );
    let [right, wrong] = [&account, &unknown].map(|account| {
        let user = KeyPair::new_user();
        let claims = json!({ "type": "user", "version": 2, "subs": -1, "data": -1, "payload": -1 });
        let block = |name, text| format!("-----BEGIN {name}-----\n{text}\n------END {name}------");
        let jwt = block("NATS USER JWT", jwt(account, &user, &claims));
        format!("{jwt}\n\n{}", block("USER NKEY SEED", user.seed().unwrap()))
    });
    check_login(nats, &server, "credentials_file", [&right, &wrong]);
}

/// Writes `NAME.pem` and `NAME.key`. Without `options`, that is an authority.
fn certify(directory: &Path, name: &str, options: &str) {
    let arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
         -out {name}.pem -keyout {name}.key {options}"
    );
    let mut openssl = command("openssl");
    let output =
        openssl.current_dir(directory).args(arguments.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn tls_checks_both_ends_and_never_falls_back(nats: &Nats) {
    let (directory, address) = (tempfile::tempdir().unwrap(), own_address());
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    certify(directory.path(), "ca", "");
    certify(directory.path(), "other", "");
    certify(directory.path(), "server", &format!("{signed} -addext subjectAltName=IP:{address}"));
    certify(directory.path(), "bridge", signed);
    let file = |key: &str, name: &str| format!("{key} = {:?}\n", directory.path().join(name));
    let identity = |name: &str| {
        file("cert_file", &format!("{name}.pem")) + &file("key_file", &format!("{name}.key"))
    };
    let (trust, distrust) = (file("ca_file", "ca.pem"), file("ca_file", "other.pem"));
    let server =
        nats.start_at(address, &format!("tls {{\n{trust}{}verify = true\n}}", identity("server")));

    round_trip(&server, &(identity("bridge") + &trust));
    mentions(&refusal(&server, &(identity("bridge") + &distrust)), &["UnknownIssuer"]);
    refusal(&server, &trust);
    refusal(&nats.start(""), &trust);

    // This one never asks for the bridge's certificate.
    drop(server);
    let open = nats.start_at(address, &format!("tls {{\n{}}}", identity("server")));
    check_pickle_is_left(&open, &(identity("bridge") + &trust), "");
}

fn a_pickle_from_an_open_server_is_imported_only_where_the_route_says_so(nats: &Nats) {
    let server = nats.start("");
    check_pickle_is_left(&server, "", "ack_wait = '1s'");
    let trusting = Machine::start(&[&server], &format!("{IMPORT}pickle = true"));
    let sink = trusting.jobs();
    wait_until("the pickle arrives", || number(&sink.get_timeout(DEADLINE).unwrap()) == 0);
}

fn a_login_that_others_can_do_without_lets_no_pickle_in(nats: &Nats) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "sesame").unwrap();
    let login = format!("user = 'ada'\npassword_file = {:?}", file.path());
    let users = "authorization { users: [{ user: ada, password: sesame }] }";
    check_pickle_is_left(&nats.start(""), &login, "");
    check_pickle_is_left(&nats.start(&format!("{users}\nno_auth_user: ada")), &login, "");
    check_pickle_is_left(&nats.start(users), &login, "pickle = false");
}
