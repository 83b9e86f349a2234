use super::secure;
use crate::support::{Client, F, Server, Site};

fn plain(server: &Server) -> Client {
    Client::connect(server.daemon.address("root at http://"))
}

#[test]
fn plain_requests_are_sent_to_the_same_url_under_https() {
    let server = secure(Site::new(), &["--listen-http=0", "--health=/up"]);
    let port = server.address.port();
    for (method, target, host, status, expected) in [
        ("GET", "/a%20b?x=1", "Host: a.test:80", 301, format!("a.test:{port}/a%20b?x=1")),
        ("HEAD", "//b.test/\"", "Host: [::1]", 301, format!("[::1]:{port}//b.test/%22")),
        ("DELETE", "/F", "Host: a.test", 308, format!("a.test:{port}/F")),
    ] {
        let reply = plain(&server).ask(method, target, &[host], b"");
        assert_eq!(
            (reply.status, reply.field("location")),
            (status, Some(&*format!("https://{expected}")))
        );
    }
    assert_eq!(plain(&server).ask("GET", "/F", &["Host: a.test@b.test"], b"").status, 400);
    assert_eq!(plain(&server).send("GET /F HTTP/1.0\r\n\r\n").reply().status, 400);
    assert_eq!(plain(&server).get("/up").status, 200);
}

#[test]
fn the_public_port_can_differ_and_the_redirect_can_be_off() {
    let server = secure(Site::new(), &["--listen-http=0", "--https-port=443"]);
    assert_eq!(plain(&server).get("/F").field("location"), Some("https://test/F"));
    let server = secure(Site::new(), &["--listen-http=0", "--redirect-http=false"]);
    assert_eq!(plain(&server).get("/F").outcome(), (200, F));
}
