use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Deserialize;

use super::*;

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum Balance {
    #[default]
    RoundRobin,
    SourceHash,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Settings {
    max_connections: u16,
    balance: Balance,
    quiet: bool,
    allow: Vec<Parsed<IpAddr>>,
    headers: BTreeMap<String, String>,
    route: Vec<Located<Route>>,
}

#[derive(Debug, Deserialize)]
struct Route {
    listen: Located<String>,
}

const CLEAN: &str = "version = 1\n[serve]\nanything = 1\n[relay]\nmax-connections = 8\n\
    balance = \"source-hash\"\nquiet = true\nallow = [\"::1\"]\nheaders = { X-Tag = \"é\" }\n\
    [[relay.route]]\nlisten = \"80\"\n";

fn read(bytes: &[u8]) -> Result<Settings, String> {
    parse("p.toml", bytes, "relay").map_err(|failure| failure.to_string())
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let marked = format!("\u{feff}{CLEAN}");
    let typed = "Version = \"1\"\n[SERVE]\n\n[Relay]\nMax_Connections = \"8\"\n\
        BALANCE = \"Source_Hash\"\nquiet = \"Yes\"\nallow = \" ::1\"\nHeaders = { X-Tag = \"é\" }\n\
        [Relay.Route]\nListen = 80";
    let variants: [Vec<u8>; 8] = [
        CLEAN.into(),
        CLEAN.replace('\n', "\r\n").into(),
        CLEAN.replace('\n', "\r").into(),
        marked.clone().into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        [CLEAN.as_bytes(), b"# caf\xe9\n"].concat(),
        typed.into(),
    ];
    let unmarked: Vec<u8> = utf16(CLEAN, u16::to_le_bytes);
    assert!(read(&unmarked).err().unwrap().contains("save it as UTF-8"));
    for bytes in variants {
        let settings = read(&bytes).unwrap();
        assert_eq!((settings.max_connections, settings.quiet), (8, true));
        assert_eq!(settings.balance, Balance::SourceHash);
        assert_eq!(settings.allow, ["::1".parse().unwrap()]);
        assert_eq!(settings.headers["X-Tag"], "é");
        let listen = &settings.route[0].listen;
        assert_eq!(listen.value, "80");
        let message = listen.place.failure("no").to_string().to_lowercase();
        assert_eq!(message, "p.toml:11: relay.route.listen: no");
    }
}

#[test]
fn errors_name_the_line_the_key_and_the_remedy() {
    let cases: &[(&[u8], &str, &str)] = &[
        (b"[relay]\nbalanse = 1", "p.toml:2: relay.balanse:", "did you mean balance?"),
        (b"[relay]\nzzzzzzzz = 1", "p.toml:2: relay.zzzzzzzz:", "flags that --help lists)"),
        (b"[relay]\nworker_connections = 1", "p.toml:2:", "the equivalent is max-connections)"),
        (b"[relay]\nsendfile = true", "p.toml:2:", "needs no setting"),
        (b"[relay]\nallow = []\nallow = [\n]", "p.toml:3: allow:", "keep one"),
        (b"[relay]\n[relay]", "p.toml:2: [relay]:", "keep one"),
        (b"[relay]\nbalance = \"x\"", "p.toml:2: relay.balance:", "round-robin, source-hash"),
        (b"[relay]\nmax-connections = -1", "p.toml:2: relay.max-connections:", "0 to 65535"),
        (b"[relay]\nquiet = 1\nQuiet = 0", "p.toml:3: relay.Quiet:", "keep one"),
        (b"[relay]\nquiet = 1\nquiet = 0", "p.toml:3: quiet:", "keep one"),
        (b"[relay]\nallow = [\n\"::1\",\n\"x\"]", "p.toml:4: relay.allow:", "IP address"),
        (b"[relay]\n\n[[relay.route]]", "p.toml:3: relay.route:", "add listen = "),
        (b"[relay]\nbalance = source", "p.toml:2: balance:", "in \"quotes\""),
        (b"[relay]\nheaders.a = \"\xe9\"", "p.toml:2: relay.headers.a:", "save the file as UTF-8"),
        (b"new = 1\nversion = 2", "p.toml:2: version:", "upgrade pagepass"),
        (b"quiet = true", "p.toml:1: quiet:", "under [relay]"),
        (b"[[relay]]", "p.toml:1: relay:", "write a table"),
        (b"", "p.toml: there is no [relay]", "add one"),
    ];
    for (text, place, remedy) in cases {
        let message = read(text).unwrap_err();
        assert!(message.starts_with(place) && message.contains(remedy), "{message}");
    }
}

#[test]
fn an_endless_file_is_refused() {
    let failure = load::<Settings>(Path::new("/dev/zero"), "relay").unwrap_err();
    assert!(failure.to_string().contains("larger than 16 MiB"));
}
