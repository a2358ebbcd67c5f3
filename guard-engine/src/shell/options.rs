//! Which options of a program take a value, so that a file's name or a number is not taken for a host or a command.
//!
//! An option that is not listed is taken to have none, so the word after it is still judged.

/// Letters, and long names with spaces between them.
#[derive(Clone, Copy)]
pub struct OptionNames(&'static str, &'static str);

#[derive(Clone, Copy)]
pub struct ProgramOptions {
    /// Their value is neither a host nor a command.
    valued: OptionNames,
    /// Their value is where to connect, or for a wrapper what to run.
    leading: OptionNames,
}

pub enum OptionValue<'a> {
    None,
    Plain(&'a str),
    Leading(&'a str),
}

const NONE: OptionNames = OptionNames("", "");

const CURL: OptionNames = OptionNames(
    "ACDEFHKPQTUXYbcdemortuwyz",
    "aws-sigv4 cacert capath cert cert-type ciphers config connect-timeout continue-at cookie cookie-jar crlfile \
     data data-ascii data-binary data-raw data-urlencode dump-header etag-compare etag-save expect100-timeout form \
     form-string header hsts interface json keepalive-time key key-type limit-rate mail-from max-filesize max-redirs \
     max-time netrc-file noproxy oauth2-bearer output output-dir pass pinnedpubkey proxy-header proxy-user quote range \
     referer request retry retry-delay retry-max-time speed-limit speed-time stderr time-cond tls-max trace \
     trace-ascii unix-socket upload-file url-query user user-agent variable write-out",
);
const CURL_HOSTS: OptionNames = OptionNames(
    "x",
    "connect-to dns-servers preproxy proxy proxy1.0 resolve socks4 socks4a socks5 socks5-hostname",
);
const WGET: OptionNames = OptionNames(
    "ADIOPQRTUXailotw",
    "accept append-output body-data body-file ca-certificate certificate config connect-timeout directory-prefix \
     dns-timeout domains header http-password http-user input-file limit-rate load-cookies method output-document \
     output-file password post-data post-file private-key quota read-timeout referer reject save-cookies timeout tries \
     user user-agent wait waitretry",
);
const HTTPIE: OptionNames =
    OptionNames("Aaop", "auth cert cert-key output raw session timeout verify");
const SUDO: OptionNames = OptionNames(
    "CDRTUgprtu",
    "chdir chroot close-from command-timeout group other-user prompt role type user",
);
const XARGS: OptionNames =
    OptionNames("EILPadns", "arg-file delimiter max-args max-chars max-procs");

/// The options of a program that takes a host without a scheme.
pub fn of_network_program(program: &str) -> Option<ProgramOptions> {
    let (valued, leading) = match program {
        "curl" => (CURL, CURL_HOSTS),
        "wget" => (WGET, OptionNames("e", "execute")),
        "http" | "https" => (HTTPIE, NONE),
        "ssh" => (OptionNames("BDEFIOPQSbceilmp", ""), OptionNames("JLRWo", "")),
        "sftp" => (OptionNames("BDFPRSXbcils", ""), OptionNames("Jo", "")),
        "nc" | "ncat" | "netcat" => {
            (OptionNames("Xeiopqsw", "exec output wait"), OptionNames("x", "proxy"))
        }
        "ping" => (OptionNames("IMQSTWcilmpstw", ""), NONE),
        "dig" => (OptionNames("bcfkpty", ""), NONE),
        "socat" => (OptionNames("Tt", ""), NONE),
        "ftp" | "host" | "nslookup" | "telnet" => (NONE, NONE),
        _ => return None,
    };
    Some(ProgramOptions { valued, leading })
}

/// The options of a program that runs the rest of its arguments.
pub fn of_wrapper(program: &str) -> Option<ProgramOptions> {
    let (valued, leading) = match program {
        "sudo" => (SUDO, NONE),
        "doas" => (OptionNames("Cu", ""), NONE),
        "env" => (OptionNames("Cau", "argv0 chdir unset"), OptionNames("S", "split-string")),
        "exec" => (OptionNames("a", ""), NONE),
        "nice" => (OptionNames("n", "adjustment"), NONE),
        "stdbuf" => (OptionNames("eio", "error input output"), NONE),
        "time" => (OptionNames("fo", "format output"), NONE),
        "timeout" => (OptionNames("ks", "kill-after signal"), NONE),
        "xargs" => (XARGS, NONE),
        "builtin" | "busybox" | "command" | "nohup" | "setsid" => (NONE, NONE),
        _ => return None,
    };
    Some(ProgramOptions { valued, leading })
}

impl ProgramOptions {
    /// What looking up one option may cost.
    pub fn steps(&self, option: &str) -> usize {
        if option.starts_with("--") { (self.valued.1.len() + self.leading.1.len()) / 8 } else { 0 }
    }

    /// The value of an option or of a cluster of letters. It is the rest of that word, or else the next word.
    pub fn value<'a>(
        &self,
        option: &'a str,
        rest: &mut impl Iterator<Item = &'a str>,
    ) -> OptionValue<'a> {
        let (is_leading, attached) = if let Some(long) = option.strip_prefix("--") {
            let (name, attached) = long.split_once('=').map_or((long, None), |(a, b)| (a, Some(b)));
            let has = |names: &str| names.contains(name) && names.split(' ').any(|it| it == name);
            let is_leading = has(self.leading.1);
            if name.is_empty() || !(is_leading || has(self.valued.1)) {
                return OptionValue::None;
            }
            (is_leading, attached)
        } else {
            let takes = |letter| self.valued.0.contains(letter) || self.leading.0.contains(letter);
            let Some(at) = option.find(takes) else { return OptionValue::None };
            let attached = Some(&option[at + 1..]).filter(|it| !it.is_empty());
            (self.leading.0.contains(&option[at..=at]), attached)
        };
        match attached.or_else(|| rest.next()) {
            Some(value) if is_leading => OptionValue::Leading(value),
            Some(value) => OptionValue::Plain(value),
            None => OptionValue::None,
        }
    }
}
