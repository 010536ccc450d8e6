"""Headless Chromium and Firefox, which resolve no name and so reach nothing beyond loopback."""

import json
import os
from contextlib import contextmanager

from tests.servers import library, program

# With a driver and a browser named, Selenium looks for no download. These make sure.
os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
webdriver = library("selenium.webdriver")
Keys = webdriver.Keys

CHROMIUM_FLAGS = [
    "--headless",
    "--no-sandbox",  # it refuses to run as root otherwise
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "toolkit.telemetry.enabled": False,
    "app.normandy.enabled": False,
    "browser.region.update.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "browser.download.viewableInternally.enabledTypes": "",
}
_WHEN_IDLE = """
const [done] = arguments;
const check = () => (document.body.ariaBusy === "true" ? setTimeout(check, 5) : done());
setTimeout(check);
"""
_WHEN_TRUE = """
const done = arguments[0];
const check = () => ({}) ? done() : setTimeout(check, 10);
check();
"""


def _chromium(downloads):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


def _firefox(downloads):
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr")
    options.add_argument("--headless")
    for name, value in (FIREFOX_PREFERENCES | {"browser.download.dir": str(downloads)}).items():
        options.set_preference(name, value)
    return webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver")))


@contextmanager
def browser(name, downloads):
    with {"chromium": _chromium, "firefox": _firefox}[name](downloads) as driver:
        driver.set_window_size(1240, 1000)
        driver.set_script_timeout(20)
        yield Page(driver, downloads)


class Page:
    """Each action returns once the page has finished what it started."""

    def __init__(self, driver, downloads):
        self.driver = driver
        self.downloads = downloads
        self.run = driver.execute_script

    def settle(self):
        self.driver.execute_async_script(_WHEN_IDLE)

    def wait_until(self, condition):
        self.driver.execute_async_script(_WHEN_TRUE.format(condition))

    def open(self, address):
        self.driver.get(address)
        self.settle()

    def reload(self):
        self.driver.refresh()
        self.settle()

    def find(self, selector):
        found = self.driver.find_element("css selector", selector)
        self.run("arguments[0].scrollIntoView({block: 'center'})", found)
        return found

    def actions(self):
        return webdriver.ActionChains(self.driver, duration=0)

    def click(self, selector, times=1):
        actions = self.actions()
        (actions.double_click if times == 2 else actions.click)(self.find(selector)).perform()
        self.settle()

    def choose(self, name, value):
        self.find(f"#filters [name={name}] [value={json.dumps(value)}]").click()
        self.settle()

    def press(self, *keys):
        self.actions().send_keys(*keys).perform()
        self.settle()

    def texts(self, selector):
        """Without the marks that isolate right-to-left names."""
        found = self.run(
            "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)", selector
        )
        return [text.replace("\u2068", "").replace("\u2069", "") for text in found]

    def text(self, selector):
        return self.texts(selector)[0]
