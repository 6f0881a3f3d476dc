"""Sentences that were written for the benchmark: some to choose on, and others to judge by."""

CHOOSING = """\
The ferry leaves at seven, so we should be at the harbour by half past six.
She repaired the old radio with parts from a broken television.
Prices rose again in March, mostly because of the cost of fuel.
If the test fails, print the last ten lines of the log and stop.
My grandfather kept bees behind the shed for almost forty years.
Water boils at a lower temperature high up in the mountains.
The judge asked both lawyers to keep their closing remarks short.
Could you tell me where the nearest pharmacy is, please?
After the second goal, the home team stopped attacking altogether.
Fold the egg whites into the batter, then bake it for twenty minutes.
The museum bought the painting in 1962 for a very small sum.
Nobody had noticed that the river was rising during the night.
""".splitlines()

JUDGING = """\
The train to the coast was cancelled because of the storm.
Heavy snow has closed the airport until tomorrow morning.
We missed the last bus and had to walk home in the rain.
Her flight landed two hours late, and her suitcase never arrived.
The new bridge will carry both cars and bicycles across the valley.
You can rent a small car at the station for thirty euros a day.
Chop the onions finely and fry them until they turn golden.
This soup tastes better if you leave it to stand overnight.
He burned the toast again while he was reading the newspaper.
The bakery on the corner sells out of bread before noon.
Add a pinch of salt to the water before you put in the pasta.
They ordered fish, but the waiter brought them chicken instead.
The doctor told him to rest his knee for at least three weeks.
A short walk after dinner can help you to sleep more deeply.
The nurse measured her blood pressure and wrote down the result.
Most children recover from the illness without any medicine.
I have had a headache ever since I stopped drinking coffee.
The hospital is looking for volunteers to visit elderly patients.
The program crashes whenever the input file is empty.
Restart the server after you have changed the settings.
She wrote a script that renames all of her photographs by date.
A strong password is long, and is not used anywhere else.
The laptop's battery now lasts for barely an hour.
Our database grew so large that the nightly backup no longer finishes.
The bank raised its interest rate for the third time this year.
He saves a tenth of his salary and invests it in index funds.
The company lost money last quarter, although its sales went up.
Rents in the city centre have doubled within ten years.
Please send the invoice to our accounts office by Friday.
The two firms agreed to merge after months of secret talks.
Owls can turn their heads much further than people can.
The oak in our garden loses its leaves later than the other trees.
Whales travel thousands of miles to reach warmer water in winter.
A fox has been stealing eggs from the neighbour's hens.
The moon moves a little further from the earth every year.
Glaciers carved these valleys at the end of the last ice age.
The goalkeeper saved a penalty in the final minute of the match.
She has been training for the marathon since early January.
Rain stopped the tennis final halfway through the second set.
Their coach resigned after the team lost six games in a row.
He learned to swim in a lake when he was five years old.
The chess club meets in the library on Wednesday evenings.
The novel begins with a letter that was never delivered.
Our choir is rehearsing a piece that none of us had heard before.
The film was far too long, but its music was wonderful.
Students must hand in their essays before the end of term.
The castle was built in the twelfth century to guard the road.
Voters will choose a new mayor on the first Sunday in May.
""".splitlines()
